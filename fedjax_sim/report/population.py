"""A picture of a population: how large its clients are, and which labels they hold."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib import colormaps, style, ticker
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from PIL import Image

from fedjax_sim.core.errors import UsageError
from fedjax_sim.records.files import replacing

_MOST_BINS = 40
_MOST_CLIENTS = 100
_MOST_COLOURS = 10  # more classes than this are drawn as a heat map
_MOST_CLASSES = 100
_MOST_TICKS = 31
_SOFTWARE = "fedjax-sim data stats"


def check_replaceable(path: Path) -> None:
    """Refuses a file that exists, unless it is a picture that `draw_population` made."""
    if path.exists():
        with suppress(OSError), Image.open(path) as picture:
            if picture.info.get("Software") == _SOFTWARE:
                return
        raise UsageError(f"{path} exists already. Choose another file with --out.")


def draw_population(
    path: Path,
    title: str,
    sizes: np.ndarray,
    label_counts: np.ndarray | None,
    label_names: Sequence[str] | None = None,
) -> None:
    """Writes `population_figure` of the other arguments to `path`, as a PNG file."""
    # Otherwise a label such as "$5 to $10" would be set as a formula, or by a user's TeX.
    with style.context(["default", {"text.parse_math": False}]):
        figure = population_figure(title, sizes, label_counts, label_names)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                figure.savefig(draft, format="png", dpi=120, metadata={"Software": _SOFTWARE})
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def population_figure(
    title: str,
    sizes: np.ndarray,
    label_counts: np.ndarray | None,
    label_names: Sequence[str] | None = None,
) -> Figure:
    """A histogram of the clients' sizes, beside each client's mix of labels.

    Args:
        title: The data set's name.
        sizes: Each client's number of examples, [clients].
        label_counts: Each client's examples of each class, [clients, classes], or None.
        label_names: The classes' names; by default their numbers.
    """
    widths = [5] if label_counts is None else [5, 8]
    figure = Figure(figsize=(sum(widths), 5), layout="constrained")
    figure.suptitle(f"{title}: {len(sizes):,} clients, {sizes.sum():,} examples")
    (panels,) = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False)
    _draw_sizes(panels[0], sizes)
    if label_counts is not None:
        names = label_names or [str(label) for label in range(label_counts.shape[1])]
        _draw_mix(panels[1], label_counts, [_legible(name) for name in names])
    return figure


def _draw_sizes(axes: Axes, sizes: np.ndarray) -> None:
    low, high = int(sizes.min()), int(sizes.max())
    skewed = high > 10 * np.median(sizes)
    # Whole-numbered edges, or some bins would hold more possible sizes than their neighbours.
    if skewed:
        edges = np.unique(np.geomspace(low, high + 1, _MOST_BINS).round().astype(int))
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    else:
        step = -(-(high + 1 - low) // _MOST_BINS)
        edges = np.arange(low, high + step + 1, step)
        axes.set_xlim(max(low - 3 * step, 0), high + 3 * step)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.hist(sizes, (edges - 0.5).tolist(), edgecolor="white", linewidth=0.5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    axes.set(title="Client sizes", xlabel="Examples on a client", ylabel="Clients")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_mix(axes: Axes, counts: np.ndarray, names: Sequence[str]) -> None:
    total = len(counts)
    shown = counts[np.sort(np.random.default_rng(0).permutation(total)[:_MOST_CLIENTS])]
    shares = shown / shown.sum(axis=1, keepdims=True)
    shares = shares[np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))]
    whose = f"{len(shown)} clients at random" if len(shown) < total else "Clients"
    axes.set(title="Label mix", xlabel=f"{whose}, by their commonest label", xticks=[])
    if len(names) <= _MOST_COLOURS:
        floors = np.cumsum(shares, axis=1) - shares
        bars = [
            axes.bar(range(len(shown)), share, 0.9, floor, color=colormaps["tab10"](label))
            for label, (share, floor) in enumerate(zip(shares.T, floors.T, strict=True))
        ]
        axes.legend(bars, names, loc="upper left", bbox_to_anchor=(1, 1), reverse=True)
        axes.set(ylabel="Share of a client's examples", ylim=(0, 1), xlim=(-0.6, len(shown) - 0.4))
        return
    labels = np.sort(np.argsort(-counts.sum(axis=0), kind="stable")[:_MOST_CLASSES])
    # On a linear scale, one dominant label would make all the others white.
    image = axes.imshow(
        shares.T[labels], "Blues", PowerNorm(0.5, vmin=0), aspect="auto", origin="lower"
    )
    # The darkest row gets a tick, or it would be taken for its neighbour.
    stride = -(-len(labels) // _MOST_TICKS)
    ticks = range(shares.sum(axis=0)[labels].argmax() % stride, len(labels), stride)
    axes.set_yticks(ticks, [names[labels[row]] for row in ticks], fontsize="small")
    axes.set_ylabel("Label" if len(labels) == len(names) else f"The {len(labels)} commonest labels")
    axes.figure.colorbar(image, ax=axes, label="Share of a client's examples")


def _legible(name: str) -> str:
    name = name if name.isprintable() and name.strip() else repr(name)
    return name if len(name) <= 24 else f"{name[:23]}\u2026"
