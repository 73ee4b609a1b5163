"""The reference models by name."""

from collections.abc import Callable

from flax import nnx

from fedjax_sim.models import audio, celeba, cnn, dense, resnet, text
from fedjax_sim.models.spec import ModelSpec
from fedjax_sim.models.transformer.small import SmallTransformer

MODELS: dict[str, Callable[[ModelSpec, nnx.Rngs], nnx.Module]] = {
    "logreg": dense.LogReg,
    "leaf_logreg": dense.LeafLogReg,
    "mlp": dense.Mlp,
    "leaf_cnn": cnn.LeafCnn,
    "leaf_lstm": text.LeafLstm,
    "bag_logreg": text.BagLogReg,
    "sent140_lstm": text.Sent140Lstm,
    "celeba_cnn": celeba.CelebaCnn,
    "reddit_lstm": text.RedditLstm,
    "transformer": SmallTransformer,
    "fedavg_cnn": cnn.FedAvgCnn,
    "small_cnn": cnn.SmallCnn,
    "moon_cnn": cnn.MoonCnn,
    "resnet10": resnet.ResNet10,
    "resnet18": resnet.ResNet18,
    "audio_cnn": audio.AudioCnn,
}
# These take token ids.
TEXT_MODELS = ("leaf_lstm", "bag_logreg", "sent140_lstm", "reddit_lstm", "transformer")
