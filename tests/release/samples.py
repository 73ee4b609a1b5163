"""The calls and commands that trained the folders in stored/, and what the tests read from them.

The release ran this file to make the samples, so it uses only what the release's docs show. All
paths are relative to a copy of stored/.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import optax

import fedjax_sim as fs
from tests.release.commands import command

ROUNDS, EXTENDED_ROUNDS = 4, 8

# No checkpoint is saved by time or by round. So a resumed run still has the stored checkpoint,
# which a run that was trained again from the start would lack.
SHARED = {"eval_every": 2, "checkpoint_every": 0, "report": False}
SHARED_FLAGS = "--eval_every=2 --checkpoint_every=0 --noreport"
# The task stays multiclass where a method allows that: XLA counts other FLOPs for the binary
# task's loss in JAX 0.12 than in 0.10, with the release's code too.
CLINICS = {"dataset": "custom", "data": "clinics.csv"}
CLINICS_FLAGS = "--dataset=custom --data=clinics.csv"
VISITS_FLAGS = "--dataset=custom --data=visits.csv"
SYNTHETIC_FLAGS = "--num_clients=8 --num_features=4 --num_classes=3 --batch_size=16"

COSTS = ("local_steps", "examples_trained", "bytes_down", "bytes_up", "flops")
SCORES = ("test_loss", "test_accuracy", "test_forgetting", "global_test_loss", "test_rmse")
COLUMNS = (*COSTS, *SCORES, "simulated_seconds", "epsilon")


def train_command(name, flags):
    def train(rounds):
        command(f"fedjax-sim train --out={name} --rounds={rounds} {SHARED_FLAGS} {flags}")

    return train


def stopped_scaffold(rounds, **more):
    settings = {"clients_per_round": 2, "batch_size": 4, **CLINICS, **SHARED, **more}
    fs.train(algorithm="scaffold", rounds=rounds, out="stopped_scaffold", **settings)


def pictures_in_memory():
    x = np.random.default_rng(2).integers(256, size=(40, 3, 3, 1), dtype=np.uint8)
    return fs.FederatedData.from_arrays(x, x[:, :, 0, 0].argmax(axis=1), np.arange(40) % 4)


def fedadam_object(rounds):
    settings = {"clients_per_round": 3, "batch_size": 4, **CLINICS, **SHARED}
    fs.train(algorithm=fs.fedadam(b1=0.8), rounds=rounds, out="fedadam_object", **settings)


def byte_arrays(rounds):
    fs.train(data=pictures_in_memory(), client_lr=1e-5, rounds=rounds, out="byte_arrays", **SHARED)


def comparison(rounds):
    command(
        f"fedjax-sim sweep --out=comparison --rounds={rounds} {SHARED_FLAGS} {SYNTHETIC_FLAGS} "
        "--clients_per_round=3 --rank_by=loss --grid=client_lr=0.001,0.03 --seeds=0,1 "
        "--arm=FedProx:mu=0.5 --arm=FedAdam"
    )


def stopped_sweep(rounds, **more):
    fs.sweep(
        grid={"algorithm": ["fedavg", "fedadam", fs.fedprox(mu=0.5)], "seed": [0, 1]},
        client_lr=optax.exponential_decay(0.2, transition_steps=1, decay_rate=0.8),
        clients_per_round=3,
        batch_size=4,
        rank_by="loss",
        rounds=rounds,
        out="stopped_sweep",
        **CLINICS | SHARED | more,
    )


class Sample(NamedTuple):
    train: Callable  # trains the folder up to a number of rounds
    objects: Callable = dict  # gives the arguments of `load_run` that a folder cannot hold


RUN_FLAGS = {
    "plain": f"{SYNTHETIC_FLAGS} --clients_per_round=3 --client_lr=0.03 --keep_best=val_loss "
    "--keep_checkpoints=4 --diagnostics=forgetting",
    # The covariance is updated once before the checkpoint, and once after it.
    "mocha": f"{CLINICS_FLAGS} --task=binary --algorithm=mocha --hparams=lambda=0.1,block=3",
    "ditto": f"{CLINICS_FLAGS} --algorithm=ditto --partition=file:partition.json "
    "--clients_per_round=2 --batch_size=4",
    "private": f"{CLINICS_FLAGS} --clients_per_round=3 --dp_clip=0.5 --dp_noise=1",
    "fedadam": f"{CLINICS_FLAGS} --algorithm=fedadam --clients_per_round=3 --batch_size=4",
    "timed_top_k": "--dataset=custom --data=pictures --clients_per_round=3 --batch_size=4 "
    "--compress_top_k=0.25 --fleet=lognormal --flops_per_second=1e6 --client_dropout=0.25",
    # These two ran on defaults that have changed: the rate, the id as a feature, and the scaling.
    "table_regression": f"{VISITS_FLAGS} --task=regression --label_column=stay --standardize",
    "table_classes": f"{VISITS_FLAGS} --label_column=outcome --drop_columns=stay",
}
RUNS = {name: Sample(train_command(name, flags)) for name, flags in RUN_FLAGS.items()} | {
    "stopped_scaffold": Sample(stopped_scaffold),
    "byte_arrays": Sample(byte_arrays, lambda: {"data": pictures_in_memory()}),
    "fedadam_object": Sample(fedadam_object, lambda: {"algorithm": fs.fedadam(b1=0.8)}),
}
SWEEPS = {"comparison": Sample(comparison), "stopped_sweep": Sample(stopped_sweep)}
STORES = {"pictures": "custom", "plays": "shakespeare"}  # each store's data set


def read_run(folder):
    """A run's records and last global model. These need neither the data nor any object."""
    run = fs.load_run(folder)
    rounds = run.rounds().to_pydict()
    columns = ("round", "clients", "delivered", "train_loss", *COLUMNS)
    totals = ("rounds", "best_round", *COLUMNS)
    by_client = {}
    for row in run.clients().to_pylist():
        wanted = ("delivered", *COSTS) if row["phase"] == "training" else ("num_examples", "loss")
        rows = by_client.setdefault(f"{row['phase']} {row['round']}", {})
        assert row["client"] not in rows, f"{folder} has a second row like {row}"
        rows[row["client"]] = [exact(name, row[name]) for name in wanted]
    return {
        "status": run.status,
        "round": run.round,
        "summary": {name: exact(name, run.summary[name]) for name in totals if name in run.summary},
        "rounds": {
            name: [exact(name, value) for value in rounds[name]]
            for name in columns
            if name in rounds
        },
        "clients": by_client,
        "params": flattened(run.model()),
    }


def read_state(name):
    """What needs a run's checkpoint and data: the clients' own models, and a new evaluation."""
    run = fs.load_run(name, **RUNS[name].objects())
    loss = "test_loss" if "test" in run.simulation.data.splits else "eval_train_loss"
    return {
        loss: run.evaluate()[loss],
        "models": {client: flattened(run.model(client)) for client in client_ids(run.simulation)},
    }


def read_sweep(folder):
    """A sweep's table, and the run of each trial that has saved a model."""
    sweep = fs.read_sweep(folder)
    rows = [
        {
            "stage": row.stage,
            "arm": row.arm,
            "rank": row.rank,
            "settings": dict(row.settings),
            "trials": {trial.folder.name: trial.status for trial in row.trials},
            "test_loss": None if row.unfinished else row.score("test_loss")[0],
        }
        for row in sweep.rows
    ]
    trials = {trial.folder.name: read_run(trial.folder) for trial in sweep.trials if trial.summary}
    return {"rank_by": sweep.rank_by, "rows": rows, "trials": trials}


def read(name):
    return read_sweep(name) if name in SWEEPS else read_run(name)


def read_report(name):
    columns = ["mean", "std", "seeds", "unfinished", "p10", "rounds", "bytes", "flops"]
    return fs.Report(name, metric="loss").results.select(columns).to_pylist()


def read_data(data):
    """All that prepared data holds, with a hash in place of the examples of each client."""

    def hashed(fields):
        return {
            name: hashlib.sha256(np.asarray(column[:], "<f8").tobytes()).hexdigest()[:16]
            for name, column in fields.items()
        }

    return {
        "fingerprint": data.fingerprint,
        "groups": None if data.groups is None else list(data.groups),
        "label_names": data.preprocessing.label_names,
        "notes": data.notes,
        "server_test": data.server_test and hashed(data.server_test),
        "splits": {
            name: {client: hashed(split.client(i)) for i, client in enumerate(data.client_ids)}
            for name, split in data.splits.items()
        },
    }


def client_ids(simulation):
    return [str(client) for client in simulation.data.client_ids]


def flattened(model):
    return {name: np.ravel(array).tolist() for name, array in model.params.items()}


def exact(name, value):
    """A whole cost becomes an integer, so that it is compared exactly and not to rounding."""
    return int(value) if name in COSTS and value is not None and value % 1 == 0 else value
