"""Every Python example in the README and the docs of release 0.1.0 runs unchanged.

pages/ holds each page's Python blocks verbatim. A test makes the files that a page presupposes,
runs its blocks in order in an empty folder, and checks what they leave.
"""

import io
import math
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.io import savemat

import fedjax_sim as fs
from fedjax_sim.data import download
from tests.release.commands import command
from tests.release.expected import HERE

pytestmark = pytest.mark.slow

SMALL = {"num_clients": 10, "rounds": 2, "report": False}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDJAX_SIM_CACHE", str(tmp_path / "cache"))


def run_page(page, **names):
    """Runs a page's blocks in order, and returns the names that they have defined."""
    text = (HERE / "pages" / f"{page}.txt").read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"<{page}.md, block {number}>", "exec"), names)
    return names


def write_femnist_download():
    """Puts 60 made-up writers of 100 pictures where FEMNIST is downloaded to. 5% are 3 writers."""
    pictures = []
    for row in range(6000):
        pixels, label = np.full((28, 28), 255, np.uint8), row % 4
        pixels[7 * label : 7 * label + 7] = 0
        pixels[7 * label, :2] = divmod(row, 100)  # so that none is a copy of another
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        pictures.append({"bytes": png.getvalue(), "path": f"{label}.png"})
    columns = {
        "image": pictures,
        "character": [0, 1, 2, 3] * 1500,
        "writer_id": [f"writer {row // 100}" for row in range(6000)],
    }
    folder = Path("cache/downloads/femnist/huggingface")
    folder.mkdir(parents=True)
    pq.write_table(pa.table(columns), folder / "train-00000-of-00001.parquet")


def write_visits():
    """Patients over 55 stay, and some ages are missing."""
    lines = ["hospital,patient,visit_date,age,ward,readmitted"]
    for row, age in enumerate(np.random.default_rng(0).integers(20, 90, 120)):
        cells = (
            f"hospital {row % 4},p{row // 2},2024-01-{1 + row % 28:02}",
            f"{age if row % 17 else ''},{('north', 'south', 'east')[row % 3]}",
            "stay" if age > 55 else "home",
        )
        lines.append(",".join(cells))
    Path("visits.csv").write_text("\n".join(lines) + "\n")
    Path("new_visits.csv").write_text("age,ward\n71,north\n34,south\n")


def test_every_page_has_a_test():
    pages = [page.stem.lower().replace("-", "_") for page in (HERE / "pages").iterdir()]
    assert len(pages) == 15
    assert [page for page in pages if f"test_{page}" not in globals()] == []


def test_readme(capsys, monkeypatch):
    write_femnist_download()
    (real,) = download.SOURCES["femnist"]["huggingface"]  # whose checksum no stand-in has
    monkeypatch.setitem(
        download.SOURCES["femnist"], "huggingface", (download.RemoteFile(real.url),)
    )
    # The CNN's 100 rounds take minutes, so the example gets a `range` that ends after two.
    names = run_page("README", range=lambda stop: range(min(stop, 2)))
    *rounds, accuracy = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in rounds] == ["1", "2"]
    assert names["metrics"]["bytes_up"] == 3 * 26_414_840  # an upload's size in docs/costs.md
    assert float(accuracy) > 0.2  # the stand-in has 4 of the 62 classes


def test_algorithms():
    assert isinstance(run_page("algorithms")["algorithm"], fs.Algorithm)


def test_conditions():
    metrics = run_page("conditions")["metrics"]
    assert metrics["bytes_up"] > 0 and metrics["simulated_seconds"] > 0


def test_data():
    data = run_page("data")["data"]
    assert (data.num_clients, sorted(data.splits)) == (50, ["test", "train"])


def test_data_files():
    write_visits()
    names = run_page("data-files")
    features = ("age", "ward=east", "ward=north", "ward=south")
    assert names["data"].preprocessing.feature_names == features
    rows = names["data"].splits["train"].source_rows
    trained = np.genfromtxt("visits.csv", delimiter=",", names=True)["age"][rows]
    trained = np.nan_to_num(trained, nan=np.nanmedian(trained))
    old, young = (np.array([71, 34]) - trained.mean()) / trained.std()
    np.testing.assert_allclose(names["x"], [[old, 0, 1, 0], [young, 0, 0, 1]], rtol=1e-6)


def test_devices():
    sampler, data = run_page("devices")["smallest_half"], fs.load_data(num_clients=10)
    task = fs.make_task("logreg", data)
    sim = fs.Simulation(task, data, fs.fedavg(), clients_per_round=5, sampler=sampler)
    sizes = data.splits["train"].sizes
    assert sorted(sizes[sim.plan(0).clients]) == sorted(sizes)[:5]


def test_diagnostics(capsys):
    names = run_page("diagnostics")
    forgetting, sharpness = map(float, capsys.readouterr().out.splitlines()[0].split())
    assert math.isfinite(forgetting) and sharpness > 0
    assert names["after"]["test_accuracy"] > names["before"]["test_accuracy"]


def test_mocha():
    rng = np.random.default_rng(0)
    cells = {"X": np.empty((1, 3), object), "Y": np.empty((1, 3), object)}
    for client, size in enumerate((8, 12, 16)):
        cells["X"][0, client] = x = rng.normal(size=(size, 4))
        cells["Y"][0, client] = np.sign(x[:, :1])
    savemat("small.mat", cells)
    run_page("mocha")
    assert fs.load_data("custom", "small.npz", task="binary").sizes.tolist() == [8, 12, 16]


def test_models():
    assert isinstance(run_page("models")["task"], fs.Task)


def test_new_algorithm():
    names = run_page("new-algorithm")
    names["test_signs"]()
    names["test_packed_signs"]()


def test_privacy():
    assert 0 < run_page("privacy")["metrics"]["epsilon"] < 8  # one of the 100 rounds is spent


def test_report():
    for seed, name in enumerate("abc"):
        fs.train(seed=seed, eval_every=1, out=f"runs/{name}", **SMALL)
    assert run_page("report")["report"].results["seeds"].to_pylist() == [2]
    for name in ("compare.html", "costs.pdf", "progress.png"):
        assert Path(name).stat().st_size > 1000


def test_run_folder(capsys):
    write_visits()
    command(
        "fedjax-sim train --dataset=custom --data=visits.csv --task=binary "
        "--client_column=hospital --label_column=readmitted --split_by=patient "
        "--drop_columns=visit_date --impute=median --standardize --out=runs/visits"
    )
    fs.train(out="runs/femnist", **SMALL)
    names = run_page("run-folder")
    assert names["run"].predict("new_visits.csv", client="hospital 3").tolist() == ["stay", "home"]
    assert capsys.readouterr().out.count("'train_loss'") == 20  # the callback prints each round
    assert set(names["table"]["round"].to_pylist()) == {1, 2}


def test_sweeps():
    final = run_page("sweeps")["found"].final
    assert sorted((row.arm, row.seeds) for row in final) == [("FedAvg", 3), ("FedProx", 3)]
    assert [trial.status for trial in fs.read_sweep("runs/rates").trials] == ["finished"] * 6


def test_training():
    assert run_page("training")["summary"]["test_accuracy"] > 0.34  # the commonest label's share
