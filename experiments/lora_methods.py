"""The federated LoRA methods by accuracy and bytes: a pretrained BERT learns tweets' sentiment.

FedIT is FedAvg on the adapters (Zhang et al., arXiv:2305.05644). The other methods' papers are
named in their docstrings. Each client is tested on examples of its own, since FedSA-LoRA has no
global model.
"""

from typing import Any

import numpy as np

import fedjax_sim as fs
from experiments import scores
from experiments.lab import Lab, Result, main, panels

RANK = 8
MINILM, ROBERTA = "hf:sentence-transformers/all-MiniLM-L6-v2", "hf:FacebookAI/roberta-base"
METHODS = {
    "FedIT": "fedavg",
    "FFA-LoRA": "ffa_lora",
    "FedSA-LoRA": "fedsa_lora",
    "FedEx-LoRA": "fedex_lora",
}


def _data(lab: Lab) -> dict[str, Any]:
    clients = {"partition": "dirichlet:1", "num_clients": 4}
    if lab.scale == "smoke":  # which downloads no checkpoint, and so has no tokenizer
        return lab.source("mnist") | clients
    cut = {"sample_fraction": 0.2, "sequence_length": 32, "split": "0.7,0.3"}
    size = cut if lab.scale == "cpu" else {"split": "0.98,0.01,0.01"}
    return lab.source("sent140") | clients | size | {"split_by": "example"}


def _arms(lab: Lab) -> dict[str, dict[str, Any]]:
    rates = lab.pick(smoke=[0.01], cpu=[0.001], paper=[0.0003, 0.001, 0.003, 0.01])
    arms: dict[str, dict[str, Any]] = {
        name: {"algorithm": one, "lora_rank": RANK} for name, one in METHODS.items()
    }
    arms["Head only"] = {"trainable": "^(head|classifier)/"}
    arms = {name: arm | {"client_lr": rates} for name, arm in arms.items()}
    if lab.scale == "smoke":  # each arm compiles for seconds
        return {name: arms[name] for name in ("FedSA-LoRA", "Head only")}
    if lab.scale == "cpu":  # nothing is tuned, and the training loss of these two hardly falls
        for name in ("FFA-LoRA", "Head only"):
            arms[f"{name}, tenfold rate"] = arms[name] | {"client_lr": [0.01]}
    return arms


def run(lab: Lab) -> Result:
    data, arms = _data(lab), _arms(lab)
    sweep = lab.sweep(
        "methods",
        **data,
        model=lab.pick(smoke="mlp", cpu=MINILM, paper=ROBERTA),
        arms=arms,
        seeds=range(lab.pick(smoke=1, cpu=1, paper=3)),
        clients_per_round=4,
        rounds=lab.pick(smoke=3, cpu=10, paper=500),
        local_steps=lab.pick(smoke=8, cpu=8, paper=10),
        batch_size=lab.pick(smoke=8, cpu=8, paper=128),
        client_optimizer="adam",
        eval_every=0,
    )
    rows: list[tuple] = []
    figure, (left, right) = panels(2)
    for row in (scores.final(sweep, arm) for arm in arms):
        accuracy, deviation = scores.percent(row)
        runs = scores.runs_of(row)
        up, down = (runs[0].summary[f"client_bytes_{way}"] for way in ("up", "down"))
        rounds, loss = scores.mean_curve(row, "train_loss")
        left.plot(rounds, loss, label=row.arm)
        right.errorbar([up + down], [accuracy], np.nan_to_num(deviation), linestyle="")
        auroc = row.score("test_auroc")[0] if "test_auroc" in runs[0].summary else None
        rows.append((row.arm, accuracy, deviation, auroc, up, down, row.settings["client_lr"]))
    guess = scores.commonest_label_accuracy(fs.load_data(**data))
    rows.append(("Each client's commonest label", guess, *[None] * 5))
    right.axhline(guess, color="grey", linestyle=":", marker="")
    left.set(xlabel="Round", ylabel="Clients' training loss")
    right.set(xlabel="A client's bytes up and down in a round", ylabel="Test accuracy (%)")
    right.set_xscale("log")
    left.legend(fontsize="small")
    columns = "Method", "Accuracy %", "Deviation", "AUROC", "Bytes up", "Bytes down", "Rate"
    return Result(columns, rows, figure)


if __name__ == "__main__":
    main(run)
