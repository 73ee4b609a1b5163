"""The algorithms by name and by family, as `fedjax-sim algorithms` and the docs list them."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from fedjax_sim.algos.afl import afl
from fedjax_sim.algos.apfl import apfl
from fedjax_sim.algos.centralized import centralized
from fedjax_sim.algos.dfedavgm import dfedavgm
from fedjax_sim.algos.diagnostics import conflicts, divergence
from fedjax_sim.algos.diloco import diloco
from fedjax_sim.algos.ditto import ditto
from fedjax_sim.algos.fcfl import fcfl
from fedjax_sim.algos.fedadagrad import fedadagrad
from fedjax_sim.algos.fedadam import fedadam
from fedjax_sim.algos.fedalign import fedalign
from fedjax_sim.algos.fedasync import fedasync
from fedjax_sim.algos.fedavg import fedavg
from fedjax_sim.algos.fedavgm import fedavgm
from fedjax_sim.algos.fedbabu import fedbabu
from fedjax_sim.algos.fedbn import fedbn
from fedjax_sim.algos.fedbuff import fedbuff
from fedjax_sim.algos.feddf import feddf
from fedjax_sim.algos.feddyn import feddyn
from fedjax_sim.algos.fedex_lora import fedex_lora
from fedjax_sim.algos.fedexp import fedexp
from fedjax_sim.algos.fedgh import fedgh
from fedjax_sim.algos.fedinit import fedinit
from fedjax_sim.algos.fedlc import fedlc
from fedjax_sim.algos.fednova import fednova
from fedjax_sim.algos.fedntd import fedntd
from fedjax_sim.algos.fedper import fedper
from fedjax_sim.algos.fedproto import fedproto
from fedjax_sim.algos.fedprox import fedprox
from fedjax_sim.algos.fedrep import fedrep
from fedjax_sim.algos.fedrod import fedrod
from fedjax_sim.algos.fedrolex import fedrolex
from fedjax_sim.algos.fedrs import fedrs
from fedjax_sim.algos.fedsa_lora import fedsa_lora
from fedjax_sim.algos.fedsam import fedsam
from fedjax_sim.algos.fedsgd import fedsgd
from fedjax_sim.algos.fedyogi import fedyogi
from fedjax_sim.algos.ffa_lora import ffa_lora
from fedjax_sim.algos.flexlora import flexlora
from fedjax_sim.algos.gossip_sgd import gossip_sgd
from fedjax_sim.algos.gradient_tracking import gradient_tracking
from fedjax_sim.algos.heterofl import heterofl
from fedjax_sim.algos.hierfavg import hierfavg
from fedjax_sim.algos.ifca import ifca
from fedjax_sim.algos.lg_fedavg import lg_fedavg
from fedjax_sim.algos.local import local
from fedjax_sim.algos.mime import mime
from fedjax_sim.algos.mimelite import mimelite
from fedjax_sim.algos.minibatch_sgd import minibatch_sgd
from fedjax_sim.algos.mocha import mocha
from fedjax_sim.algos.moon import moon
from fedjax_sim.algos.per_fedavg import per_fedavg
from fedjax_sim.algos.pfedme import pfedme
from fedjax_sim.algos.qfedavg import qfedavg
from fedjax_sim.algos.reptile import reptile
from fedjax_sim.algos.scaffold import scaffold
from fedjax_sim.algos.tramark import tramark
from fedjax_sim.core.algorithm import Algorithm

SYMBOLS = (
    "Traffic is in numbers for each client and round, and state is what is kept besides the global "
    "model. P is the number of parameters. There are N clients and C classes, a client has n "
    "training examples, and the features have the width d."
)


class Method(NamedTuple):
    """A method's entry. Its sizes are in the terms of SYMBOLS."""

    factory: Callable[..., Algorithm]
    purpose: str
    down: str = "P"
    up: str = "P"
    server: str = ""
    client: str = ""

    @property
    def name(self) -> str:
        return self.factory.__name__

    @property
    def hparams(self) -> list[str]:
        """Its factory's arguments with their defaults, as `--hparams` takes them."""

        def spelled(value: object) -> str:
            if isinstance(value, tuple):
                return ",".join(map(spelled, value))
            return f"{value:g}" if isinstance(value, float) else str(value).lower()

        return [
            name.removesuffix("_") + f"={spelled(one.default)}" * (one.default is not one.empty)
            for name, one in inspect.signature(self.factory).parameters.items()
        ]


_SHARE, _NEIGHBOUR = "its share of P", "P a neighbour"
FAMILIES = {
    "Baselines": (
        Method(fedavg, "local SGD, then an average"),
        Method(fedsgd, "one gradient on all of a client's data"),
        Method(minibatch_sgd, "one step on a fraction of it"),
        Method(centralized, "SGD on the pooled data", "0", "0", "the optimizer's"),
        Method(local, "no federation", "0", "0", client="P a rate"),
    ),
    "Against client drift": (
        Method(fedprox, "a pull toward the global model"),
        Method(scaffold, "control variates", "2P", "2P", "P", "P"),
        Method(
            feddyn, "a dynamic penalty that makes the clients' optima agree", server="P", client="P"
        ),
        Method(mimelite, "local steps with the server's momentum", "2P", "2P", "P"),
        Method(mime, "the same, corrected by the cohort's gradient", "3P", "2P", "2P"),
        Method(fedsam, "sharpness-aware steps"),
        Method(fedinit, "starts away from the client's last model", client="P"),
        Method(moon, "contrasts features with the client's last model", client="P"),
        Method(fedalign, "aligns the last stage's Lipschitz constant"),
    ),
    "Against label skew": (
        Method(fedntd, "distils the not-true classes"),
        Method(fedlc, "calibrates logits by the client's class counts"),
        Method(fedrs, "scales the logits of the client's absent classes"),
    ),
    "Server rules": (
        Method(fedavgm, "server momentum", server="P"),
        Method(fedadagrad, "Adagrad on the server", server="2P"),
        Method(fedadam, "Adam on the server", server="2P"),
        Method(fedyogi, "Yogi on the server", server="2P"),
        Method(fedexp, "extrapolates, and scores the mean of its last two models", server="P"),
        Method(fednova, "normalizes updates by local work", up="P + 1"),
        Method(fedgh, "projects conflicts out of updates"),
        Method(feddf, "distils the clients' models on public data"),
    ),
    "Personalization": (
        Method(fedper, "keeps some arrays on the client", "the rest", "the rest", client="those"),
        Method(
            fedrep,
            "trains a personal head, then the body",
            "the body",
            "the body",
            client="the head",
        ),
        Method(
            fedbabu, "trains the body under a fixed head, and fine-tunes", "the body", "the body"
        ),
        Method(fedbn, "keeps BatchNorm on the client", "the rest", "the rest", client="BatchNorm"),
        Method(
            lg_fedavg,
            "personal bodies under a shared head",
            "the head",
            "the head",
            client="the body",
        ),
        Method(fedrod, "a balanced shared model, and a personal head on top", client="a head"),
        Method(
            fedproto, "shares only each class's mean features", "Cd", "d a class held", "Cd", "P"
        ),
        Method(ditto, "a personal model beside the global one", client="P"),
        Method(apfl, "a learnt mix of a personal model and the global one", client="P"),
        Method(pfedme, "a personal model within a proximal term's reach"),
        Method(per_fedavg, "learns a model to take one step from"),
        Method(reptile, "learns a model to fine-tune from"),
        Method(ifca, "k models, of which each client picks one", "kP", "P + 1", "kP"),
        Method(mocha, "related linear SVMs", "P + 1", "P", "NP and a covariance", "n"),
    ),
    "Fairness": (
        Method(qfedavg, "favours clients with high loss", up="P + 1"),
        Method(afl, "minimizes the worst mixture's loss", up="P + 1", server="P and N weights"),
        Method(fcfl, "min-max loss within budgets on disparity", up="2P + 2", server="P"),
    ),
    "Large models": (
        Method(
            diloco,
            "AdamW on the clients, Nesterov's momentum on the server",
            server="P",
            client="2P",
        ),
        Method(ffa_lora, "LoRA with a frozen A", "all but A", "all but A"),
        Method(fedsa_lora, "LoRA with a personal B", "A", "A", client="all but A"),
        Method(
            fedex_lora, "LoRA with an exact mean", "P and the adapted layers", server="those layers"
        ),
    ),
    "Asynchronous": (
        Method(fedbuff, "a step for each full buffer of updates", server="P a version in use"),
        Method(fedasync, "mixes in each model as it arrives", server="P a version in use"),
    ),
    "Graphs and hierarchies": (
        Method(
            gossip_sgd,
            "a step, and a mix with the neighbours",
            _NEIGHBOUR,
            _NEIGHBOUR,
            client="a model",
        ),
        Method(
            dfedavgm,
            "many steps with momentum, then a mix",
            _NEIGHBOUR,
            _NEIGHBOUR,
            client="a model",
        ),
        Method(
            gradient_tracking,
            "also mixes an estimate of the mean gradient",
            "2" + _NEIGHBOUR,
            "2" + _NEIGHBOUR,
            client="three models",
        ),
        Method(hierfavg, "edge servers under a cloud", server="P an edge"),
    ),
    "Uneven clients": (
        Method(heterofl, "weak clients train the first units", _SHARE, _SHARE),
        Method(fedrolex, "weak clients train a rolling window of units", _SHARE, _SHARE),
        Method(flexlora, "weak clients train lower ranks", _SHARE, _SHARE),
    ),
    "Watermarks and diagnostics": (
        Method(tramark, "a traceable watermark for each client", server="N watermarks"),
        Method(conflicts, "logs how many pairs of updates conflict"),
        Method(divergence, "logs how far the clients' models spread"),
    ),
}
METHODS = {one.name: one for family in FAMILIES.values() for one in family}
ALGORITHMS = {name: one.factory for name, one in METHODS.items()}
