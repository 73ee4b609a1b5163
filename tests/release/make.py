"""Writes pages/, stored/ and expected/ with the code of release 0.1.0.

Copy this folder into a checkout of commit b3c0a90, run `python -m tests.release.make` there, and
copy back what is new. Never make these files with later code: they stand for what users have.
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedjax_sim as fs
from tests.release import jobs, samples
from tests.release.commands import command, listed_flags
from tests.release.expected import HERE

COMMIT = "b3c0a90"
CHECKOUT = Path(fs.__file__).parents[1]
STOPPED_AFTER = 3


def write_expected(name, values):
    text = json.dumps(values, indent=1, allow_nan=False)
    # Each innermost list or mapping goes on one line.
    text = re.sub(r"[\[{]\n[^\[\]{}]*[\]}]", lambda found: re.sub(r"\n *", " ", found[0]), text)
    (HERE / "expected" / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def write_pages_and_names():
    """Copies each page's Python blocks, and lists the names that any page shows."""
    names = set()
    for page in (CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")):
        text = page.read_text(encoding="utf-8")
        if blocks := re.findall(r"^```python\n.*?^```\n", text, re.DOTALL | re.MULTILINE):
            (HERE / "pages" / f"{page.stem}.txt").write_text("\n".join(blocks), encoding="utf-8")
        names.update(re.findall(r"\b(?:fs|fedjax_sim)(?:\.\w+)+", text))
        for module, members in re.findall(r"`(fedjax_sim[\w.]+)`: ([^|]+)", text):
            names.update(f"{module}.{member}" for member in re.findall(r"\w+", members))
        # The prose also has public names without `fs.`, and a Simulation's methods after `sim.`.
        bare = re.findall(r"`(\w+)(\.\w+)?", text.replace("`sim.", "`Simulation."))
        names.update(f"fs.{name}" for name, _ in bare if name in fs.__all__)
        names.update(f"fs.{n}{member}" for n, member in bare if n in fs.__all__ and n[0].isupper())
    write_expected("names", sorted({re.sub(r"^fs\.", "fedjax_sim.", name) for name in names}))


def write_clinics():
    """Six clinics of uneven size, each with its own linear rule for a noisy binary label."""
    rng = np.random.default_rng(0)
    lines = ["client,a,b,c,y"]
    for client, size in zip("uvwxyz", (10, 12, 15, 19, 24, 30), strict=True):
        x = rng.normal(size=(size, 3))
        y = x @ (np.array([1, -1, 0.5]) + 0.5 * rng.normal(size=3)) > 0.5 * rng.normal(size=size)
        for (a, b, c), label in zip(x, y, strict=True):
            lines.append(f"{client},{a:.3f},{b:.3f},{c:.3f},{label:d}")
    Path("clinics.csv").write_text("\n".join(lines) + "\n")


def write_visits():
    """Three visits of each of 20 patients, with a rare outcome that comes first in the alphabet."""
    rng = np.random.default_rng(3)
    lines = ["client,patient_id,dose,outcome,stay"]
    for row in range(60):
        patient, dose = row // 3, rng.normal(2, 0.5)
        outcome, stay = "case" if dose > 2.3 else "control", 30 + 4 * dose + rng.normal()
        lines.append(f"{'uv'[patient % 2]},{patient / 10},{dose:.2f},{outcome},{stay:.1f}")
    Path("visits.csv").write_text("\n".join(lines) + "\n")


def write_stores(sources):
    """Scaled pictures with a test set on the server, and windows of text in groups."""
    rng = np.random.default_rng(1)
    (sources / "pictures").mkdir()
    for part, count in (("train", 60), ("test", 30)):
        x = rng.integers(256, size=(count, 3, 3, 1), dtype=np.uint8)
        np.savez(sources / "pictures" / f"{part}.npz", x=x, y=x[:, :, 0, 0].argmax(axis=1))
    command(
        f"fedjax-sim data prepare --dataset=custom --data={sources}/pictures --pixel_scale=signed "
        "--partition=iid --num_clients=5 --out=pictures"
    )

    speeches = "".join(
        f"  {role}. {role.title()} speaks for time number {number},\n    and falls silent.\n"
        for number in range(4)
        for role in ("QUEEN", "FOOL")
    )
    plays = (
        f"\n1601\n\n{title}\n\nby William Shakespeare\n\nACT I. SCENE 1.\n\n{speeches}\nTHE END\n"
        for title in ("THE SONNETS", "A STORM", "A FEAST")
    )
    (sources / "book.txt").write_text("".join(plays))
    command(
        f"fedjax-sim data prepare --dataset=shakespeare --data={sources}/book.txt "
        "--sequence_length=10 --out=plays"
    )


def write_samples():
    def stop_run(row):
        if row["round"] == STOPPED_AFTER:
            raise KeyboardInterrupt

    def stop_sweep(trial, row):
        if trial.settings["algorithm"] == "fedadam":
            stop_run(row)

    write_clinics()
    write_visits()
    with tempfile.TemporaryDirectory() as sources:
        write_stores(Path(sources))
    command(
        f"fedjax-sim data prepare {samples.CLINICS_FLAGS} --partition=dirichlet:0.5 "
        "--num_clients=5 --split=0.6,0.2,0.2 --data_seed=3 --save_partition=partition.json"
    )
    stops = {"stopped_scaffold": stop_run, "stopped_sweep": stop_sweep}
    for name, sample in (samples.RUNS | samples.SWEEPS).items():
        if name in stops:
            with contextlib.suppress(KeyboardInterrupt):
                sample.train(samples.ROUNDS, callback=stops[name])
        else:
            sample.train(samples.ROUNDS)
    # These files hold absolute paths, which would tie the samples to this machine.
    for file in (*Path().rglob("config.json"), *Path().rglob("commit_success.txt")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


def record_samples():
    """Records each sample in the current folder, and then an unbroken longer run in its place."""
    partitioned = fs.load_data(**samples.CLINICS, partition="file:partition.json")
    write_expected("partition", samples.read_data(partitioned))
    for name, dataset in samples.STORES.items():
        write_expected(name, samples.read_data(fs.load_data(dataset, name)))
    for name, sample in (samples.RUNS | samples.SWEEPS).items():
        values = {"stored": samples.read(name), "report": samples.read_report(name)}
        if name in samples.RUNS:
            values["stored_state"] = samples.read_state(name)
        shutil.rmtree(name)
        sample.train(samples.EXTENDED_ROUNDS)
        values["unbroken"] = samples.read(name)
        if name in samples.RUNS:
            values["unbroken_state"] = samples.read_state(name)
        write_expected(name, values)


def main():
    changes = ["git", "-C", CHECKOUT, "diff", "--quiet", COMMIT, "--", "fedjax_sim", "docs"]
    if subprocess.run(changes).returncode:
        sys.exit(f"{CHECKOUT} does not hold the code and the docs of commit {COMMIT}.")
    for name in ("pages", "stored", "expected"):
        shutil.rmtree(HERE / name, ignore_errors=True)
        (HERE / name).mkdir()

    write_pages_and_names()
    subcommands = ("train", "sweep", "report", "data", "leaf", "trace")
    write_expected("flags", {name: listed_flags(name) for name in subcommands})
    write_expected("batches", {name: jobs.drawn_batches(name) for name in jobs.BATCH_JOBS})
    write_expected("costs", {name: jobs.counted_costs(name) for name in jobs.COST_JOBS})
    with contextlib.chdir(HERE / "stored"):
        write_samples()
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(copy):
        shutil.copytree(HERE / "stored", copy, dirs_exist_ok=True)
        record_samples()


if __name__ == "__main__":
    main()
