import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fedjax_sim as fs
from fedjax_sim.cli.main import execute

TABLE = ["--dataset=custom", "--data=rows.csv"]


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"00{i % 3},{i},{i % 7},{'yes' if i % 2 else 'no'}" for i in range(30)]
    Path("rows.csv").write_text("\n".join(["client,a,b,y", *rows]))


def test_stats_prints_the_table_on_leafs_website_and_draws_a_picture(capsys):
    assert execute(["data", "stats"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1:7] == [
        "1000 users",
        "107553 samples (total)",
        "107.55 samples per user (mean)",
        "num_samples (std): 213.22",
        "num_samples (std/mean): 1.98",
        "num_samples (skewness): 3.10",
    ]
    assert sum(int(line.split("\t")[1]) for line in lines[9:-2]) == 1000
    assert Image.open("synthetic_stats.png").format == "PNG"


def test_stats_counts_a_leaf_set_before_its_split_unless_one_is_asked_for(capsys, monkeypatch):
    monkeypatch.setattr("fedjax_sim.report.population.draw_population", lambda *args: None)
    np.savez("few.npz", client=["a"] * 5 + ["b"], x=np.ones((6, 2)), y=np.arange(6) % 2)
    assert execute(["data", "stats", "--data=few.npz"]) == 0
    assert "2 users\n6 samples" in capsys.readouterr().out
    assert execute(["data", "stats", "--data=few.npz", "--split=0.8,0.2"]) == 0
    printed = capsys.readouterr()
    assert "1 users\n5 samples" in printed.out and "dropped 1 of 2" in printed.err


def test_stats_replaces_its_own_picture_and_no_other(capsys):
    Image.new("L", (1, 1)).save("mine.png")
    assert execute(["data", "stats", *TABLE, "--out=mine.png"]) == 2
    assert "mine.png exists already" in capsys.readouterr().err
    assert Image.open("mine.png").size == (1, 1)
    assert [execute(["data", "stats", *TABLE]) for _ in range(2)] == [0, 0]


def test_stats_blames_no_flags_that_were_not_given_and_prints_though_it_cannot_draw(capsys):
    assert execute(["data", "export", *TABLE, "--out=copy"]) == 0
    assert execute(["data", "stats", "--data=copy", "--out=rows.csv/a.png"]) == 2
    printed = capsys.readouterr()
    assert "3 users\n30 samples" in printed.out
    assert "Cannot write" in printed.err and "flags" not in printed.err


def test_prepare_fails_if_it_could_keep_nothing(monkeypatch, capsys):
    monkeypatch.setenv("FEDJAX_SIM_CACHE", "rows.csv/cache")
    assert execute(["data", "prepare", *TABLE]) == 2
    assert "FEDJAX_SIM_CACHE" in capsys.readouterr().err


def test_prepare_prints_the_flags_that_train_on_its_store(capsys):
    assert execute(["data", "prepare", *TABLE, "--task=binary", "--out=my store"]) == 0
    assert "--dataset=custom --data='my store' --task=binary\n" in capsys.readouterr().out


def test_a_prepared_store_and_a_saved_partition_give_the_same_data_again(capsys):
    arranged = ["--partition=iid", "--num_clients=5", "--data_seed=3"]
    outputs = ["--out=store", "--save_partition=who.json"]
    assert execute(["data", "prepare", *TABLE, *arranged, *outputs]) == 0
    assert "5 clients, 30 examples: 20 train, 10 test" in capsys.readouterr().out
    expected = fs.load_data("custom", "rows.csv", partition="iid", num_clients=5, data_seed=3)
    assert fs.load_data("custom", "store").fingerprint == expected.fingerprint
    again = fs.load_data("custom", "rows.csv", partition="file:who.json")
    assert again.fingerprint == expected.fingerprint


def test_prepare_fills_the_cache_that_training_reads(monkeypatch):
    assert execute(["data", "prepare", *TABLE]) == 0
    monkeypatch.delattr("fedjax_sim.data.loading.read_pool")
    assert fs.load_data("custom", "rows.csv").num_examples == 30


@pytest.mark.parametrize("format", ["leaf", "parquet"])
def test_an_export_reads_back_as_the_same_clients_and_splits(format):
    assert execute(["data", "export", *TABLE, f"--format={format}", "--out=copy"]) == 0
    original, copy = (fs.load_data("custom", path) for path in ("rows.csv", "copy"))
    assert copy.client_ids.tolist() == ["000", "001", "002"]
    for name, split in original.splits.items():
        np.testing.assert_array_equal(copy.splits[name].offsets, split.offsets)
        np.testing.assert_equal(dict(copy.splits[name].fields), dict(split.fields))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stat", "Did you mean 'stats'"),
        ("export", "needs --out"),
        ("export --out=copy --format=csv", "Unknown --format 'csv'"),
        ("export --out=rows.csv", "already exists"),
        ("prepare --out=.", "already exists"),
        ("prepare --out=store --save_partition=rows.csv", "exists already"),
        ("prepare --nocache", "nothing would be kept"),
        ("prepare --rounds=3", "rounds"),
        ("stats --out=rows.csv", "must be a .png file"),
        ("stats --data=absent", "no file or folder absent"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(line, message, capsys):
    before = Path("rows.csv").read_bytes()
    assert execute(["data", *line.split()]) == 2
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


def test_data_commands_and_help_start_no_jax():
    script = (
        "import sys; from fedjax_sim.cli.main import execute\n"
        "import fedjax_sim.report.population\n"
        f"for line in (['data'], ['leaf', '-h'], ['data', 'prepare', *{TABLE}]):\n"
        "    assert execute(line) == 0\n"
        "assert 'jax' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--save_partition" in done.stdout and "--smplseed" in done.stdout
