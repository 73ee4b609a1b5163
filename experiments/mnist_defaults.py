"""Every variant of FedAvg, and every named optimizer, on MNIST with no rate given."""

from typing import Any

from experiments.lab import Lab, Result, main, panels

ADAPTED = ("ffa_lora", "fedsa_lora", "fedex_lora", "flexlora")
# The variants of FedAvg, but for TraMark, which cannot be built without triggers.
METHODS = (
    *("fedavg", "fedsgd", "minibatch_sgd", "fedprox", "scaffold", "fedgh", "fedsam", "fedinit"),
    *("fedntd", "fedalign", "moon", "fednova", "fedavgm", "fedadagrad", "fedadam", "fedyogi"),
    *("reptile", "fedper", "ditto", "qfedavg", "diloco"),
    *("feddyn", "fedexp", "fedlc", "fedrs", "mimelite", "apfl", "mime", "afl", "feddf"),
    *(
        "fedrep",
        "fedbabu",
        "fedbn",
        "lg_fedavg",
        "pfedme",
        "per_fedavg",
        "fedproto",
        "fedrod",
        "ifca",
    ),
    *("fedbuff", "fedasync", "gossip_sgd", "dfedavgm", "gradient_tracking", "hierfavg"),
    *("heterofl", "fedrolex"),
    *ADAPTED,
)
OPTIMIZERS = ("adam", "adamw", "adagrad", "adadelta", "rmsprop", "yogi", "nadam", "lion", "lamb")
# Each run's one setting, with its value.
CASES = (
    *(("algorithm", name) for name in METHODS),
    *((f"{side}_optimizer", name) for side in ("client", "server") for name in OPTIMIZERS),
)


def run(lab: Lab) -> Result:
    shared = lab.source("mnist") | {
        "num_clients": lab.pick(smoke=10, cpu=1000, paper=100),
        "sample_fraction": lab.pick(smoke=1.0, cpu=0.1, paper=1.0),
        "rounds": lab.pick(smoke=2, cpu=50, paper=100),
        "eval_every": 0,
    }
    # FedAlign needs a model with stages, and FedBN one with BatchNorm.
    resnet: dict[str, Any] = {"model": "resnet10", "rounds": lab.pick(smoke=1, cpu=5, paper=100)}
    rows = []
    for setting, name in CASES:
        own = {setting: name} | (resnet if name in ("fedalign", "fedbn") else {})
        own |= {"eval_clients": 2} if name == "fedbn" else {}  # each scores the whole test set
        own |= {"lora_rank": 8} if name in ADAPTED else {}
        own |= {"hparams": "edges=2"} if name == "hierfavg" else {}
        one = lab.train(f"{setting}-{name}", **shared | own)
        rates = one.settings["client_lr"], one.settings["server_lr"]
        rows.append((setting, name, *rates, 100 * one.summary["global_test_accuracy"]))

    figure, (axes,) = panels(1)
    figure.set_figheight(8)
    axes.barh([f"{row[0]}={row[1]}" for row in rows], [row[-1] for row in rows])
    axes.set(xlabel="Test accuracy (%)", xlim=(0, 100))
    axes.invert_yaxis()
    return Result(("Setting", "Value", "client_lr", "server_lr", "Accuracy %"), rows, figure)


if __name__ == "__main__":
    main(run)
