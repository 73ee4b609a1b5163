"""The settings for real-world conditions, which apply to any algorithm. Needs no JAX."""

import os
from dataclasses import dataclass
from typing import Any

from fedjax_sim.core.errors import UsageError, check_choice
from fedjax_sim.core.settings import setting

_FOR_CLIENTS = (
    "dp_quantile",
    "dp_clip_lr",
    "dp_correlated",
    "dp_min_separation",
    "dp_max_participations",
)
# The settings that mean nothing without another one.
_NEEDS = {
    "dp_clip": ("dp_noise", "dp_epsilon", "dp_delta", "dp_unit", "dp_accountant", *_FOR_CLIENTS),
    "secure_aggregation": ("secure_bits", "secure_range", "secure_threshold"),
    "fault": ("fault_fraction", "fault_scale", "fault_target"),
    "robust": ("robust_trim", "robust_tau"),
}


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Privacy, compression, attacks, devices and cohort samplers. The stages check the values."""

    dp_clip: float | None = setting(
        None,
        "Differential privacy: the largest norm of a client's update or an example's gradient.",
    )
    dp_noise: float | None = setting(None, "The noise's deviation, as a multiple of dp_clip.")
    dp_epsilon: float | None = setting(None, "Instead of dp_noise, the epsilon of the whole run.")
    dp_delta: float | None = setting(None, "The delta at which epsilon is stated (1e-5).")
    dp_unit: str | None = setting(None, "What privacy protects: a client (default) or an example.")
    dp_accountant: str | None = setting(None, "rdp (default), or pld, which is tighter and slower.")
    dp_quantile: float | None = setting(
        None, "Let the clip follow this quantile of the norms, from dp_clip on."
    )
    dp_clip_lr: float | None = setting(None, "The rate at which it does so (0.2).")
    dp_correlated: bool = setting(False, "Correlate the noise across rounds: DP-FTRL with BLT.")
    dp_min_separation: int | None = setting(
        None, "With that, the least rounds between a client's rounds (default: the most that fit)."
    )
    dp_max_participations: int | None = setting(None, "With that, the most rounds a client joins.")
    secure_aggregation: bool = setting(
        False, "Sum the updates as whole numbers, as a secure protocol does."
    )
    secure_bits: int | None = setting(None, "An entry is rounded to one of 2^bits + 1 levels (22).")
    secure_range: float | None = setting(None, "The largest entry of a weighted update (8).")
    secure_threshold: int | None = setting(
        None, "A round with fewer updates is lost (default: more than half of the cohort)."
    )
    compress_rotate: bool = setting(False, "Rotate each uploaded array at random first.")
    compress_keep: float | None = setting(None, "Upload this share of the entries, at random.")
    compress_bits: int | None = setting(None, "Round uploaded entries at random to 1 to 16 bits.")
    compress_top_k: float | None = setting(
        None, "Instead, upload this share of the entries, the largest, with error feedback."
    )
    compress_download_bits: int | None = setting(
        None, "Round the entries of the downloaded model at random to 1 to 16 bits."
    )
    fault: str | None = setting(
        None, "What faulty clients do: labels, flip, scale, noise, alie, ipm or backdoor."
    )
    fault_fraction: float | None = setting(None, "The share of the clients that is faulty (0.2).")
    fault_scale: float | None = setting(
        None, "The factor on a faulty update, the deviation of its noise, or ALIE's z."
    )
    fault_target: int | None = setting(None, "The number of the backdoor's class (0).")
    robust: str | None = setting(
        None,
        "In place of the mean: median, trimmed_mean, krum, multi_krum, bulyan, geometric_median or "
        "centered_clipping.",
    )
    robust_tau: float | None = setting(
        None, "The radius of centered_clipping (default: the median of a round's distances)."
    )
    robust_trim: float | None = setting(
        None, "The share of a cohort that a rule such as krum takes to be faulty (0.2)."
    )
    fleet: str | os.PathLike[str] | Any = setting(
        None, "Simulate devices: equal, uniform:WIDTH, lognormal:SIGMA, or a table's file."
    )
    flops_per_second: float | None = setting(None, "The median device's speed (1e9).")
    download_bytes_per_second: float | None = setting(None, "Its download rate (2.5e6).")
    upload_bytes_per_second: float | None = setting(None, "Its upload rate (6.25e5).")
    client_dropout: float | None = setting(None, "The chance that a client's update is lost.")
    deadline: float | None = setting(None, "The simulated seconds after which a round ends.")
    stragglers: str | None = setting(
        None, "drop (default) clients that would miss the deadline, or take their partial work."
    )
    availability: str | os.PathLike[str] | None = setting(
        None, "When clients are online: day_night:SHARE:SECONDS, or a table's file."
    )
    over_selection: float | None = setting(
        None, "Start this many times the cohort, and keep the first updates to arrive."
    )
    sampler: str | Any = setting(
        None,
        "Draws cohorts: uniform, size, poisson, power_of_choice:CANDIDATES, oort or "
        "module:function (default: the method's).",
        imports=True,
    )

    def __post_init__(self) -> None:
        given = self.given("")
        for needed, names in _NEEDS.items():
            for name in names:
                if name in given and needed not in given:
                    raise UsageError(f"{name} has no effect without {needed}.")
        if self.dp_clip is not None and (self.dp_noise is None) == (self.dp_epsilon is None):
            raise UsageError("dp_clip needs either dp_noise or dp_epsilon, and not both.")
        check_choice("dp_unit", self.dp_unit or "client", ("client", "example"))
        if self.dp_unit == "example" and (idle := [n for n in _FOR_CLIENTS if n in given]):
            raise UsageError(f"{idle[0]} is for client-level privacy, and dp_unit is example.")

    def given(self, prefix: str) -> dict[str, Any]:
        """The settings that are on and begin with `prefix`, by the rest of their names."""
        return {
            name.removeprefix(prefix): value
            for name, value in vars(self).items()
            if name.startswith(prefix) and value is not None and value is not False
        }
