"""The reference models by name."""

from collections.abc import Callable

from flax import nnx

from fedjax_sim.models import cnn, dense
from fedjax_sim.models.spec import ModelSpec

MODELS: dict[str, Callable[[ModelSpec, nnx.Rngs], nnx.Module]] = {
    "logreg": dense.LogReg,
    "leaf_logreg": dense.LeafLogReg,
    "mlp": dense.Mlp,
    "leaf_cnn": cnn.LeafCnn,
}
