"""Damages small files of every format at random, and reports each read that crashes.

A read may succeed or raise UsageError. Any other exception, a dead process or a hang is a crash,
and its file is kept. It needs Linux, and the `dev` extra for writing a workbook.
"""

import gzip
import io
import json
import logging
import multiprocessing
import os
import random
import re
import resource
import shutil
import signal
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from absl import app, flags
from PIL import Image
from scipy.io import wavfile

from fedjax_sim.core.errors import UsageError
from fedjax_sim.data.loading import load_data
from fedjax_sim.data.readers.device_table import read_devices
from fedjax_sim.data.readers.inputs import read_inputs

_SECONDS = flags.DEFINE_float("seconds", 120, "The time after which no further case starts.")
_SEED = flags.DEFINE_integer("seed", 0, "Draws the damage.")
_OUT = flags.DEFINE_string("out", "runs/fuzz", "Gets the files of each crash.")

HANG_SECONDS, MAX_MEMORY = 30, 8 * 2**30
TOKENS = [
    *(b"", b" ", b"\n", b"\0", b"\xff", b'"', b",", b";", b"-", b"?", b"-1", b"0", b"1.5", b"1,5"),
    *(b"1e39", b"1e999", b"99999999999999999999", b"999999", b"nan", b"inf", b"null", b"true"),
    *(b"[]", b"{}", b"[[]]", b'"a"', b'"\\ud800"', b"Total", b"9999-99-99", b"XFD1048576"),
    *("\u0663".encode(), "\u00b2".encode(), b"y", b"client", b"train"),
]


class Sample(NamedTuple):
    """A sound source: its files by name, and the settings that read it."""

    files: dict[str, bytes]
    settings: dict[str, Any]


def samples() -> dict[str, Sample]:
    rows = [
        ["ab"[i % 2], 1.5 * i, "fm"[i % 3 % 2], f"2024-01-1{i}", 1 + i // 2 % 2] for i in range(8)
    ]
    table = [["client", "v", "sex", "day", "y"], *rows]
    x, y, clients = np.arange(8.0 * 2).reshape(8, 2), np.arange(8) % 2, list("aaaabbbb")
    pixels = np.arange(8 * 64, dtype=np.uint8).reshape(8, 8, 8)
    png = _saved(lambda file: Image.fromarray(pixels[0]).save(file, "PNG"))
    jpeg = _saved(lambda file: Image.fromarray(pixels[1]).save(file, "JPEG"))
    arrow = pa.table({"client": clients, "x": x.tolist(), "y": y})
    arrow = arrow.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": {"y": {"names": ["no", "yes"]}}}})}
    )
    book = openpyxl.Workbook()
    for row in table:
        book.active.append(row)

    def tff(file: io.BytesIO) -> None:
        with h5py.File(file, "w") as opened:
            for client in "ab":
                opened[f"examples/{client}/x"], opened[f"examples/{client}/label"] = x, y

    def stream(file: io.BytesIO) -> None:
        with pa.ipc.new_stream(file, arrow.schema) as writer:
            writer.write(arrow)

    def leaf(inputs: Any, labels: Any) -> dict[str, bytes]:
        user_data = {client: {"x": inputs, "y": labels} for client in "ab"}
        whole = {"users": ["a", "b"], "hierarchies": ["g", "h"], "user_data": user_data}
        return {"a.json": json.dumps(whole).encode()}

    def idx(array: np.ndarray) -> bytes:
        head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        return head + array.astype(np.uint8).tobytes()

    heart = [
        [40 + i, i % 2, 1 + i % 4, 120, 200, 0, 1, 150, 0, 0.5, "?", 0, 3, i % 3] for i in range(9)
    ]
    comment = {"author": "ann", "body": "one two three four five six", "subreddit": "s"}
    comments = [json.dumps(comment | {"created_utc": i, "score": 1}) for i in range(6)]
    celeba = {
        "identity_CelebA.txt": b"1.jpg 1\n2.jpg 1\n",
        "list_attr_celeba.txt": b"2\nMale Smiling\n1.jpg 1 -1\n2.jpg -1  1\n",
        **{f"img_align_celeba/{i}.jpg": jpeg for i in (1, 2)},
    }
    devices = [["client", "speed", "dropout"], ["a", 1e9, 0.1], ["b", 2, 0]]
    tweets = [[4 * (i % 2), i, "Mon", "q", "ab"[i % 2], "so good"] for i in range(4)]
    sound = _saved(lambda file: wavfile.write(file, 8000, np.arange(40, dtype=np.int16) ** 2))
    listing = [["speaker", "path", "label"], ["a", "z.wav", "no"], ["a", "z.wav", "yes"]]
    pairs = [json.dumps({"client": i, "prompt": "so good", "response": " no"}) for i in range(3)]
    few = {"partition": "iid", "num_clients": 2}
    return {
        "csv": Sample({"t.csv": _text(table)}, {"impute": "mean"}),
        "dates": Sample({"t.csv": _text(table, ";")}, {"split_by": "day", "columns": "day,v"}),
        "regression": Sample({"t.csv.gz": gzip.compress(_text(table))}, {"task": "regression"}),
        "headerless": Sample({"t.dat": _text(rows, " ")}, {"column_names": table[0]}),
        "workbook": Sample({"t.xlsx": _saved(book.save)}, {}),
        "npz": Sample({"t.npz": _saved(lambda f: np.savez(f, x=x, y=y, client=clients))}, {}),
        "parquet": Sample({"t.parquet": _saved(lambda f: pq.write_table(arrow, f))}, {}),
        "arrow": Sample({"t.arrow": _saved(stream)}, {}),
        "hdf5": Sample({"t.h5": _saved(tff)}, {}),
        "json": Sample(leaf(x[:3].tolist(), [0, 1, 0]), {}),
        "idx": Sample({"a-images-idx3-ubyte": idx(pixels), "a-labels-idx1-ubyte": idx(y)}, few),
        "pictures": Sample(
            {f"{c}/{i}.png": png if i else jpeg for c in "ab" for i in (0, 1)}, few | {"split": "1"}
        ),
        "recordings": Sample({f"ann/{c}/1.wav": sound for c in "ab"}, few | {"split": "1"}),
        "listed": Sample(
            {"t.csv": _text(listing), "z.wav": sound}, {"audio_column": "path", "split": "1"}
        ),
        "text": Sample({"t.csv": _text(table)}, {"text_column": "sex,day"}),
        "pairs": Sample(
            {"t.jsonl": "\n".join(pairs).encode()}, {"text_column": "prompt", "split": "1"}
        ),
        "zip": Sample({"t.zip": _zipped({"t.csv": _text(table)})}, {}),
        "heart": Sample(
            {"processed.va.data": _text(heart)}, {"dataset": "heart", "variant": "flamby"}
        ),
        "celeba": Sample(celeba, {"dataset": "celeba", "min_samples": 1, "split": "1"}),
        "sent140": Sample({"t.csv": _text(tweets)}, {"dataset": "sent140"}),
        "shakespeare": Sample(
            leaf(["to b", "o be"], ["e", " "]),
            {"dataset": "shakespeare", "sequence_length": 4, "split": "1"},
        ),
        "reddit": Sample({"RC.jsonl": "\n".join(comments).encode()}, {"dataset": "reddit"}),
        "devices": Sample({"t.csv": _text(devices)}, {}),
    }


def damaged(name: str, content: bytes, rng: random.Random) -> bytes:
    """`content` with one fault. That is mostly inside a container, whose checksum would find it."""
    if name.endswith(".gz") and rng.random() < 0.8:
        return gzip.compress(damaged("", gzip.decompress(content), rng))
    if content.startswith(b"PK") and rng.random() < 0.8:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
        member = rng.choice([one for one in members if "sheet" in one] * 5 + list(members))
        return _zipped(members | {member: damaged(member, members[member], rng)})
    for _ in range(rng.choice([1, 1, 2, 4])):
        words = [match.span() for match in re.finditer(rb'"[^"]*"|\[[^][]*\]|[\w.-]+', content)]
        at = rng.randrange(len(content) + 1)
        start, end = rng.choice(words or [(at, at)])
        content = rng.choice(
            [
                content[:at],
                content[:at] + rng.randbytes(1) + content[at + 1 :],
                content[:at] + rng.choice([b"\0", b"\xff"]) * 2 + content[at + 2 :],
                content[:at] + rng.choice(TOKENS) + content[at:],
                content[:start] + content[start:end] * 2 + content[end:],
                content[:start] + rng.choice(TOKENS) + content[end:],
                content[:start] + rng.choice(TOKENS) + content[end:],
                content.replace(content[start:end], rng.choice(TOKENS)),
            ]
        )
    return content


def attempt(kind: str, folder: Path, settings: dict[str, Any]) -> str:
    """Reads a folder as training and prediction do. Gives "read", "refused" or the crash."""
    signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)  # processor time, as the machine may be busy
    signal.alarm(10 * HANG_SECONDS)
    first, *others = sorted(path for path in folder.rglob("*") if path.is_file())
    try:
        if kind == "devices":
            read_devices(first, ["speed"], np.array(["a", "b"]), np.ones(2, bool))
            return "read"
        source = folder if others else first
        data = load_data(**{"dataset": "custom", "data": source, "cache": False, **settings})
        fitted = data.preprocessing
        if (fitted.features or fitted.text_columns or fitted.log_mel) and kind != "zip":
            fitted.apply(first)
        elif "dataset" not in settings and kind not in ("idx", "zip"):
            read_inputs(source, data.splits["train"].fields["x"].shape[1:], data.preprocessing)
    except UsageError:
        return "refused"
    except BaseException as error:  # as a panic in a library of Rust is no Exception
        ours = [f for f in traceback.extract_tb(error.__traceback__) if "fedjax_sim" in f.filename]
        return f"{type(error).__name__} in {Path(ours[-1].filename).name}:{ours[-1].lineno}"
    finally:
        signal.alarm(0)
    return "read"


def main(_: list[str]) -> int:
    sound, rng, counts = samples(), random.Random(_SEED.value), Counter[str]()
    crashes: set[tuple[str, str]] = set()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDJAX_SIM_CACHE"] = f"{scratch}/cache"
        folder, worker = Path(scratch, "case"), _worker()
        for kind, (files, settings) in sound.items():
            _write(folder, files)
            if (outcome := worker.submit(attempt, kind, folder, settings).result()) != "read":
                raise AssertionError(f"The sound sample {kind} was not read: {outcome}.")
        deadline = time.monotonic() + _SECONDS.value
        while time.monotonic() < deadline:
            files, settings = sound[kind := rng.choice(list(sound))]
            name = rng.choice(list(files))
            _write(folder, files | {name: damaged(name, files[name], rng)})
            try:
                outcome = worker.submit(attempt, kind, folder, settings).result()
            except BrokenProcessPool:
                outcome, worker = "the process died or hung", _worker()
            is_crash = outcome not in ("read", "refused")
            counts["crashed" if is_crash else outcome] += 1
            if is_crash and (kind, outcome) not in crashes:
                crashes.add((kind, outcome))
                kept = Path(_OUT.value, f"{_SEED.value}-{counts.total()}-{kind}")
                shutil.copytree(folder, kept, dirs_exist_ok=True)
                print(f"{kept}: {outcome}", flush=True)
        worker.shutdown()
    print(f"{counts.total():,} cases:", ", ".join(f"{n:,} {what}" for what, n in counts.items()))
    return int(bool(crashes))


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_worker)


def _prepare_worker() -> None:
    logging.disable(logging.WARNING)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))


def _write(folder: Path, files: dict[str, bytes]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _text(rows: list[list[Any]], delimiter: str = ",") -> bytes:
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode()


def _saved(save: Any) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def _zipped(members: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


if __name__ == "__main__":
    app.run(main)
