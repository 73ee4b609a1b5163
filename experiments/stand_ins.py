"""Small generated files in the data sets' own formats, for --scale=smoke.

Each has a pattern that a model can learn in a few steps. None says anything about the real data.
"""

import json
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy.io import savemat, wavfile

_LINE = "the quick brown fox jumps over a lazy dog and then runs home again to rest"


def write(name: str, parent: Path) -> Path:
    """The folder of a data set's stand-in, which is written unless it is there."""
    folder = parent / name
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=parent))
        _WRITERS[name](draft, np.random.default_rng(zlib.crc32(name.encode())))
        draft.rename(folder)
    return folder


def _pictures(
    rng: Generator, count: int, shape: tuple[int, ...], classes: int = 10
) -> tuple[np.ndarray, np.ndarray]:
    """Each class is a few bright pixels, of which a picture shows half, among stray ones."""
    patterns = rng.random((classes, *shape)) < 0.1
    labels = np.arange(count) % classes
    shown = patterns[labels] & (rng.random((count, *shape)) < 0.5)
    return 255 * (shown | (rng.random((count, *shape)) < 0.05)).astype(np.uint8), labels


def _femnist(folder: Path, rng: Generator) -> None:
    x, y = _pictures(rng, 1000, (28, 28))
    np.savez(folder / "writers.npz", x=255 - x, y=y, client=np.arange(1000) // 100)


def _idx(folder: Path, rng: Generator) -> None:
    x, y = _pictures(rng, 1200, (28, 28))
    for part, rows in {"train": slice(1000), "t10k": slice(1000, None)}.items():
        for kind, array in {"images-idx3": x[rows], "labels-idx1": y[rows]}.items():
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            (folder / f"{part}-{kind}-ubyte").write_bytes(header + array.astype("u1").tobytes())


def _cifar10(folder: Path, rng: Generator) -> None:
    x, y = _pictures(rng, 600, (3 * 32 * 32,))
    records = np.column_stack([y, x]).astype(np.uint8)
    records[:500].tofile(folder / "data_batch_1.bin")
    records[500:].tofile(folder / "test_batch.bin")


def _celeba(folder: Path, rng: Generator) -> None:
    (folder / "img_align_celeba").mkdir()
    names = [f"{number:06}.jpg" for number in range(160)]
    smiling = rng.choice([-1, 1], len(names))
    for name, smiles in zip(names, smiling, strict=True):
        face = rng.integers(0, 128, (218, 178, 3), np.uint8)
        face[109:] += 127 if smiles > 0 else 0
        Image.fromarray(face).save(folder / "img_align_celeba" / name)
    identities = [f"{name} {number // 40}\n" for number, name in enumerate(names)]
    attributes = [f"{name} {smiles}\n" for name, smiles in zip(names, smiling, strict=True)]
    (folder / "identity_CelebA.txt").write_text("".join(identities))
    (folder / "list_attr_celeba.txt").write_text(f"{len(names)}\nSmiling\n" + "".join(attributes))


def _words(rng: Generator, count: int) -> str:
    """Some words in a row of one sentence that repeats for ever."""
    words = _LINE.split()
    start = rng.integers(len(words))
    return " ".join(words[(start + i) % len(words)] for i in range(count))


def _reddit(folder: Path, rng: Generator) -> None:
    comments = (
        {"author": f"u{n % 4}", "subreddit": "pets", "created_utc": n, "body": _words(rng, 8)}
        for n in range(60)
    )
    (folder / "RC_2017-12").write_text("".join(json.dumps(one) + "\n" for one in comments))


def _sent140(folder: Path, rng: Generator) -> None:
    users = np.repeat(np.arange(16), [3, 10, 30, 100] * 4)
    lines = (
        f"{4 * glad},{n},Mon Apr 06,NO_QUERY,u{user},{_words(rng, 3)} {('sad', 'glad')[glad]}\n"
        for n, (user, glad) in enumerate(zip(users, rng.integers(2, size=len(users)), strict=True))
    )
    (folder / "training.csv").write_text("".join(lines))


def _shakespeare(folder: Path, rng: Generator) -> None:
    speeches = [f"  {role}. {_words(rng, 16)}" for role in ("KING", "QUEEN", "FOOL", "GHOST") * 4]
    lines = ["A PLAY", "by William Shakespeare", *speeches, "THE END"]
    (folder / "pg100.txt").write_text("\n".join(lines) + "\n")


def _adult(folder: Path, rng: Generator) -> None:
    """The job goes with both race and income, so an unconstrained model is unfair."""
    for part in ("data", "test"):
        lines = []
        for n in range(800):
            white, married = (rng.random(2) < 0.5).tolist()
            manager = rng.random() < (0.9 if white else 0.1)
            rich = rng.random() < 0.4 * married + 0.6 * manager
            lines.append(
                f"{20 + n % 40}, Private, {1000 + n}, {('Doctorate', 'HS-grad')[n % 2]}, {n % 16}, "
                f"Divorced, {('Sales', 'Exec-managerial')[manager]}, "
                f"{('Unmarried', 'Wife')[married]}, "
                f"{('Black', 'White')[white]}, Female, 0, 0, 40, Peru, {('<=50K', '>50K')[rich]}\n"
            )
        (folder / f"adult.{part}").write_text("".join(lines))


def _heart(folder: Path, rng: Generator) -> None:
    """The disease goes with age alone."""
    for hospital in ("cleveland", "hungarian", "switzerland", "va"):
        rows = rng.integers(1, 3, (60, 14))
        rows[:, 0] = rng.integers(30, 70, 60)
        rows[:, -1] = rows[:, 0] >= 50
        np.savetxt(folder / f"processed.{hospital}.data", rows, "%d", ",")


def _multitask(folder: Path, rng: Generator) -> None:
    """Half of the tasks have one rule and the others its opposite, which no one model can fit."""
    cells = np.empty((2, 8), object)
    rule = rng.normal(size=(5, 1))
    for task in range(8):
        cells[0, task] = x = rng.normal(size=(40, 5))
        cells[1, task] = np.sign(x @ rule) * (-1) ** task
    savemat(folder / "tasks.mat", {"X": cells[0], "Y": cells[1]})


def _spoken_digits(folder: Path, rng: Generator) -> None:
    """Each digit is a tone in noise, which the second speaker hums a little higher."""
    for digit, speaker, take in np.ndindex(10, 2, 10):
        phases = 2 * np.pi * 300 * (digit + 1) * (1 + speaker / 100) * np.arange(800) / 8000
        samples = np.sin(phases) / 2 + rng.normal(0, 0.01, 800)
        wavfile.write(folder / f"{digit}_{'ab'[speaker]}_{take}.wav", 8000, samples)


_WRITERS: dict[str, Callable[[Path, Generator], None]] = {
    "adult": _adult,
    "celeba": _celeba,
    "cifar10": _cifar10,
    "fashion_mnist": _idx,
    "femnist": _femnist,
    "heart": _heart,
    "mnist": _idx,
    "multitask": _multitask,
    "reddit": _reddit,
    "sent140": _sent140,
    "shakespeare": _shakespeare,
    "spoken_digits": _spoken_digits,
}
