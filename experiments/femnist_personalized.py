"""All personalized methods on FEMNIST's writers, each with its rate tuned on validation data."""

from typing import Any

import jax
from flax import nnx

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main, panels


class NormalizedMlp(nnx.Module):
    """The MLP with a BatchNorm on its first hidden layer, without which FedBN is FedAvg."""

    def __init__(self, spec: fs.ModelSpec, rngs: nnx.Rngs) -> None:
        self.dense1 = nnx.Linear(spec.num_features, 200, rngs=rngs)
        self.norm = nnx.BatchNorm(200, momentum=0.9, rngs=rngs)
        self.dense2 = nnx.Linear(200, 200, rngs=rngs)
        self.head = nnx.Linear(200, spec.num_outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.norm(self.dense1(x.reshape(len(x), -1))))
        return self.head(nnx.relu(self.dense2(x)))


_NORMALIZED, _TUNED = {"model": f"{__name__}:NormalizedMlp"}, {"finetune_steps": 30}
ARMS: dict[str, dict[str, Any]] = {
    "FedAvg": {"algorithm": "fedavg"},
    "FedAvg, fine-tuned": {"algorithm": "fedavg", **_TUNED},
    "FedRep": {"algorithm": "fedrep"},
    "Local models": {"algorithm": "local", "hparams": "rates=none"},
    "FedPer": {"algorithm": "fedper"},
    "FedBABU": {"algorithm": "fedbabu"},
    "LG-FedAvg": {"algorithm": "lg_fedavg"},
    "FedRoD": {"algorithm": "fedrod"},
    "FedProto": {"algorithm": "fedproto"},
    "Ditto": {"algorithm": "ditto"},
    "APFL": {"algorithm": "apfl"},
    "pFedMe": {"algorithm": "pfedme"},
    "Per-FedAvg": {"algorithm": "per_fedavg"},
    "Per-FedAvg, exact": {"algorithm": "per_fedavg", "hparams": "exact=true"},
    "Reptile, fine-tuned": {"algorithm": "reptile", "local_epochs": 1, **_TUNED},
    "IFCA": {"algorithm": "ifca"},
    "FedAvg, with BatchNorm": {"algorithm": "fedavg", **_NORMALIZED},
    "FedBN": {"algorithm": "fedbn", **_NORMALIZED},
}


def run(lab: Lab) -> Result:
    names = lab.pick(smoke=list(ARMS)[1:3], cpu=list(ARMS), paper=list(ARMS))
    sweep = lab.sweep(
        "comparison",
        **lab.source("femnist"),
        sample_fraction=lab.pick(smoke=None, cpu=0.02, paper=0.2),
        split="0.6,0.2,0.2",
        model="mlp",
        arms={name: ARMS[name] for name in names},
        grid={
            "client_lr": lab.pick(
                smoke=[0.05],
                cpu=[0.01, 0.03, 0.1, 0.3, 1.0],
                paper=[0.003, 0.01, 0.03, 0.1, 0.3, 1.0],
            )
        },
        seeds=range(lab.pick(smoke=1, cpu=2, paper=3)),
        clients_per_round=lab.pick(smoke=4, cpu=10, paper=70),
        rounds=lab.pick(smoke=8, cpu=150, paper=1000),
        eval_every=0,
    )
    rows = []
    for name in names:
        row = scores.final(sweep, name)
        summary, (worst, _) = (
            scores.runs_of(row)[0].summary,
            scores.percent(row, "test_accuracy_p10"),
        )
        costs = float(summary["flops"]), float(summary["bytes_up"])
        rows.append((name, row.settings["client_lr"], *scores.percent(row), worst, *costs))
    rows.sort(key=lambda row: -row[2])

    figure, (axes,) = panels(1)
    figure.set_figheight(5)
    axes.barh([row[0] for row in rows], [row[2] for row in rows], xerr=[row[3] for row in rows])
    axes.set(xlabel="Test accuracy (%)")
    axes.invert_yaxis()
    columns = "Method", "Rate", "Accuracy %", "Deviation", "10th percentile %", "FLOPs", "Bytes up"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
