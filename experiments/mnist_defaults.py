"""Every variant of FedAvg, and every named optimizer, on MNIST with no rate given."""

from typing import Any

from experiments.lab import Lab, Result, main, panels
from fedjax_sim.algos.catalog import ALGORITHMS
from fedjax_sim.algos.compose.averaging import Composed
from fedjax_sim.core.optimizer_rates import RATES

# TraMark cannot be built without triggers, and the other two only measure.
_LEFT_OUT = ("tramark", "conflicts", "divergence")


def cases() -> list[tuple[str, str]]:
    """Each run's one setting, with its value."""
    methods = [name for name in ALGORITHMS if name not in _LEFT_OUT]
    optimizers = [name for name in RATES if name != "sgd"]
    return [
        *(("algorithm", name) for name in methods if isinstance(ALGORITHMS[name](), Composed)),
        *((f"{side}_optimizer", name) for side in ("client", "server") for name in optimizers),
    ]


def run(lab: Lab) -> Result:
    shared = lab.source("mnist") | {
        "num_clients": lab.pick(smoke=10, cpu=1000, paper=100),
        "sample_fraction": lab.pick(smoke=1.0, cpu=0.1, paper=1.0),
        "rounds": lab.pick(smoke=2, cpu=50, paper=100),
        "eval_every": 0,
    }
    # FedAlign needs a model with stages.
    resnet: dict[str, Any] = {"model": "resnet10", "rounds": lab.pick(smoke=1, cpu=5, paper=100)}
    rows = []
    for setting, name in cases():
        own = {setting: name} | (resnet if name == "fedalign" else {})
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
