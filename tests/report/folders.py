"""Run folders, sweeps and LEAF's files with made-up numbers, written without training."""

import base64
import csv
import json
import re
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedjax_sim.records import sweeps

IDS = ("a", "b", "c", "d")
SIZES = np.array([1, 2, 3, 14])
OFFSETS = np.array([-0.2, -0.1, 0.0, 0.05])  # their mean by sample is 0.015, and by client -0.0625
LEVELS = (10, 25, 50, 75, 90)


def write_run(
    folder,
    test=(0.3, 0.5, 0.7),
    *,
    val=None,
    metric="accuracy",
    status="finished",
    ids=IDS,
    groups=None,
    flops=100.0,
    more=None,
    resolved=None,
    fingerprint="f",
    prefix="",
    **settings,
):
    """A run that is evaluated in every second round, where `test` and `val` are its scores.

    In round r the clients r % 4 and (r + 1) % 4 train. Each spends `flops` for each of its
    examples, sends 10 bytes and receives 30. `more` holds constant columns of rounds.csv.
    """
    (folder / "clients").mkdir(parents=True)
    rounds, rows, clients = 2 * len(test), [], []
    for round in range(1, rounds + 1):
        cohort = [round % 4, (round + 1) % 4]
        spent = [flops and flops * SIZES[i] for i in cohort]
        row = {"round": round, "clients": 2, "train_loss": 1 / round, "flops": flops and sum(spent)}
        row |= {"bytes_up": 20, "bytes_down": 60, **(more or {})}
        clients += [
            {"round": round, "phase": "training", "client": ids[i], "flops": own}
            for i, own in zip(cohort, spent, strict=True)
        ]
        for split, scores in (
            ("val", val),
            ("test", test),
            *[(prefix + "test", val)] * bool(prefix),
        ):
            if scores is None or round % 2:
                continue
            values = scores[round // 2 - 1] - 0.015 + OFFSETS
            for name, own in ((metric, values), ("loss", 2 - values)):
                row |= _described(f"{split}_{name}", own)
            clients += [
                {"round": round, "phase": split, "client": ids[i], "group": groups and groups[i]}
                | {"num_examples": SIZES[i], metric: values[i], "loss": 2 - values[i]}
                for i in range(4)
            ]
        rows.append(row)
    if rows:
        with (folder / "rounds.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[-1])
            writer.writeheader()
            writer.writerows(rows)
        types = {"round": "int64", "num_examples": "int64"}
        types |= dict.fromkeys(("phase", "client", "group"), "string")
        types |= dict.fromkeys(("flops", metric, "loss"), "double")
        table = pa.Table.from_pylist(clients, pa.schema(types))
        pq.write_table(table, folder / "clients" / f"rounds-{1:09}-{1:09}.parquet")
    defaults = {"dataset": "made-up", "partition": None, "algorithm": "fedavg", "hparams": None}
    defaults |= {"seed": 0, "data_seed": 0, "out": str(folder), "client_lr": 0.1}
    config = {"format_version": 1, "settings": defaults | settings, "resolved": resolved or {}}
    (folder / "config.json").write_text(json.dumps(config | {"data_fingerprint": fingerprint}))
    if status:
        summary = {"status": status, **(rows[-1] if rows else {}), "rounds": rounds}
        (folder / "summary.json").write_text(json.dumps(summary, default=float))
    return folder


def _described(key, values):
    found = {key: np.average(values, weights=SIZES), f"{key}_client_mean": values.mean()}
    for kind, each in (("p", values), ("weighted_p", np.repeat(values, SIZES))):
        levels = zip(LEVELS, np.percentile(each, LEVELS), strict=True)
        found |= {f"{key}_{kind}{level}": value for level, value in levels}
    return found


def write_sweep(folder, trials, rank_by="val_accuracy", higher_is_better=True):
    """`trials` holds (arm, stage, settings, val, test). One without scores has not started."""
    listed = []
    for number, (arm, stage, settings, val, test) in enumerate(trials):
        own = folder / "trials" / str(number)
        if test is not None:
            status = "finished" if len(test) == 3 else "diverged"
            write_run(own, test, val=val, status=status, **settings)
        listed.append(sweeps.Trial(own, arm, stage, {}, settings, 6))
    folder.mkdir(exist_ok=True)
    sweeps.write_sweep(sweeps.Sweep(folder, rank_by, higher_is_better, {}, tuple(listed)))
    return folder


def read_page(report, folder):
    """The page's text, and the texts in each of its figures."""
    html = report.write(folder / "page.html").read_text(encoding="utf-8")
    found = re.findall(r'id="figure-(\w+)">\s*<img [^>]*base64,([^"]+)"', html)
    trees = {name: ElementTree.fromstring(base64.b64decode(svg)) for name, svg in found}
    return html, {name: [e.text for e in t.findall(".//{*}text")] for name, t in trees.items()}


# As LEAF leaves them: round 0 has only test rows, and the sys file has no header.
LEAF_STAT = """\
client_id,round_number,hierarchy,num_samples,set,accuracy,loss
007,0,,10,test,0.0,4.0
f1_14,0,,30,test,0.2,4.5
007,2,,10,train,1.0,0.5
f1_14,2,,30,train,1.0,0.25
007,2,,10,test,0.5,1.5
f1_14,2,,30,test,0.9,1.25
"""
LEAF_SYS = """\
007,1,,10,train,40,50,1000
f1_14,1,,30,train,40,50,3000
007,2,,10,train,40,50,1500
"""


def write_leaf(folder, stat=LEAF_STAT, sys=LEAF_SYS):
    folder.mkdir(exist_ok=True)
    (folder / "metrics_stat.csv").write_text(stat, encoding="utf-8")
    if sys is not None:
        (folder / "metrics_sys.csv").write_text(sys, encoding="utf-8")
    return folder / "metrics_stat.csv"
