"""What a private algorithm claims. The engine draws its cohorts and accounts for it accordingly."""

from dataclasses import dataclass
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import check_count, check_number, check_switch

_LEAST_PLD_NOISE = 0.2  # the table of privacy losses grows with the inverse square of the noise


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """A claim that only the outputs of Gaussian mechanisms are released."""

    noise: float  # the noise's deviation over the clip
    delta: float = 1e-5
    accountant: str = "rdp"

    def __post_init__(self) -> None:
        self._settle("noise", "dp_noise")
        self._settle("delta", "dp_delta", most=1, positive=True)
        check_choice("dp_accountant", self.accountant, ("rdp", "pld"))
        if self.accountant == "pld" and 0 < self.noise < _LEAST_PLD_NOISE:
            raise UsageError(
                f"The accountant pld needs a dp_noise of at least {_LEAST_PLD_NOISE}. Use rdp."
            )

    def recorded(self) -> dict[str, Any]:
        """As a run folder holds it, which names the accountant only if that is not the default."""
        return {name: value for name, value in vars(self).items() if value != Guarantee.accountant}

    def _settle(self, field: str, name: str, **limits: Any) -> None:
        if (value := getattr(self, field)) is None or callable(value):
            raise UsageError(
                f"{name} must be one number, since epsilon is accounted for equal rounds."
            )
        check_number(name, value, **limits)
        object.__setattr__(self, field, float(value))


@dataclass(frozen=True, kw_only=True)
class ForClients(Guarantee):
    """It protects whole clients, of which a round takes the share `rate`."""

    rate: float

    def __post_init__(self) -> None:
        self._settle("rate", "rate", most=1, positive=True)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class Sampled(ForClients):
    """Each round releases one noisy sum over a secret Poisson cohort."""


@dataclass(frozen=True, kw_only=True)
class Correlated(ForClients):
    """The whole run is one Gaussian mechanism, whose noise is correlated across rounds.

    The noise is C^-1 n, for the lower-triangular Toeplitz matrix C with c_0 = 1 and
    c_t = sum_j omega_j theta_j^(t - 1). The constants are those of Google's federated code.
    """

    THETA = (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778)
    OMEGA = (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734)

    min_separation: int  # a client that joins round t joins again in t + this at the earliest
    max_participations: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("dp_min_separation", self.min_separation, least=1)
        check_count("dp_max_participations", self.max_participations, least=1)
        if self.min_separation > (most := _turn(self.rate)):
            raise UsageError(
                f"With dp_min_separation={self.min_separation}, too few clients are free to fill "
                f"the cohorts. The most is {most}, unless the cohorts are smaller."
            )


@dataclass(frozen=True, kw_only=True)
class ForExamples(Guarantee):
    """Each local step releases one noisy sum over a secret Poisson batch of a client's examples."""


def for_clients(
    *,
    rate: float,
    correlated: bool,
    min_separation: int | None,
    max_participations: int | None,
    **shared: Any,
) -> ForClients:
    """The guarantee that the arguments of `privacy` describe."""
    sampled = Sampled(rate=rate, **shared)
    check_switch("dp_correlated", correlated)
    if correlated:
        separation = _turn(rate) if min_separation is None else min_separation
        return Correlated(
            **vars(sampled), min_separation=separation, max_participations=max_participations
        )
    if (min_separation, max_participations) != (None, None):
        raise UsageError(
            "dp_min_separation and dp_max_participations have no effect without dp_correlated."
        )
    return sampled


def _turn(rate: float) -> int:
    """The rounds that distinct clients can fill. Rounded first, since 1 / (1 / 93) is below 93."""
    return int(round(1 / rate, 6))
