import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from fedjax_sim import UsageError
from fedjax_sim.records.writer import TRAINING, RunWriter


def test_rows_written_in_several_flushes_read_back_as_one_table(tmp_path):
    ids, groups = np.array(["007", "=1+1"]), np.array(["x", "y"])
    writer = RunWriter(tmp_path, {}, ids, groups, ["accuracy"])
    for round in (1, 2, 3):
        writer.add_clients(round, TRAINING, {"client": np.array([1]), "flops": np.array([np.nan])})
        if round == 2:
            writer.add_clients(2, "test", {"client": np.arange(2), "accuracy": np.array([0.5, 1])})
        writer.end_round({"round": round, "flops": np.nan} | ({"score": 0.5} if round == 2 else {}))
        writer.flush()
    writer.write_summary({"flops": np.nan})

    with open(tmp_path / "rounds.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert rows == [["round", "flops", "score"], ["1", "", ""], ["2", "", "0.5"], ["3", "", ""]]
    table = pq.read_table(tmp_path / "clients").to_pydict()
    assert table["round"] == [1, 2, 2, 2, 3]
    assert table["client"] == ["=1+1", "=1+1", "007", "=1+1", "=1+1"]
    assert table["group"] == ["y", "y", "x", "y", "y"]
    assert table["accuracy"] == [None, None, 0.5, 1, None]
    assert table["flops"] == [None] * 5
    assert json.loads((tmp_path / "summary.json").read_text()) == {"flops": None}
    assert json.loads((tmp_path / "config.json").read_text()) == {"format_version": 2}


@pytest.mark.parametrize(
    ("metric", "cause"),
    [("group", "cannot be named 'group'"), ("f\n1", "printable name"), (" f1", "no space")],
)
def test_a_metric_that_would_be_misread_is_refused_before_writing(tmp_path, metric, cause):
    with pytest.raises(UsageError, match=cause):
        RunWriter(tmp_path / "run", {}, np.array(["a"]), None, [metric])
    assert not (tmp_path / "run").exists()
