"""The algorithms by name."""

from collections.abc import Callable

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
from fedjax_sim.algos.fedbuff import fedbuff
from fedjax_sim.algos.feddyn import feddyn
from fedjax_sim.algos.fedex_lora import fedex_lora
from fedjax_sim.algos.fedexp import fedexp
from fedjax_sim.algos.fedgh import fedgh
from fedjax_sim.algos.fedinit import fedinit
from fedjax_sim.algos.fedlc import fedlc
from fedjax_sim.algos.fednova import fednova
from fedjax_sim.algos.fedntd import fedntd
from fedjax_sim.algos.fedper import fedper
from fedjax_sim.algos.fedprox import fedprox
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
from fedjax_sim.algos.local import local
from fedjax_sim.algos.mimelite import mimelite
from fedjax_sim.algos.minibatch_sgd import minibatch_sgd
from fedjax_sim.algos.mocha import mocha
from fedjax_sim.algos.moon import moon
from fedjax_sim.algos.qfedavg import qfedavg
from fedjax_sim.algos.reptile import reptile
from fedjax_sim.algos.scaffold import scaffold
from fedjax_sim.algos.tramark import tramark
from fedjax_sim.core.algorithm import Algorithm

_FACTORIES: tuple[Callable[..., Algorithm], ...] = (
    fedavg,
    fedsgd,
    minibatch_sgd,
    centralized,
    local,
    fedprox,
    scaffold,
    fedgh,
    fedsam,
    fedinit,
    fedntd,
    fedalign,
    moon,
    fednova,
    fedavgm,
    fedadagrad,
    fedadam,
    fedyogi,
    reptile,
    mocha,
    fedper,
    ditto,
    qfedavg,
    fcfl,
    tramark,
    ffa_lora,
    fedsa_lora,
    fedex_lora,
    diloco,
    feddyn,
    fedexp,
    fedlc,
    fedrs,
    mimelite,
    apfl,
    fedbuff,
    fedasync,
    gossip_sgd,
    dfedavgm,
    gradient_tracking,
    hierfavg,
    heterofl,
    fedrolex,
    flexlora,
    conflicts,
    divergence,
)
ALGORITHMS = {factory.__name__: factory for factory in _FACTORIES}
