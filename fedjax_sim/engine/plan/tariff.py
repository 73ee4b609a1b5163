"""What the clients of a plan spend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedjax_sim.accounting.costs import ClientCosts
from fedjax_sim.accounting.fleet import Hardware
from fedjax_sim.core.plan import Plan, Table
from fedjax_sim.engine.batches import BatchPlan
from fedjax_sim.engine.program import Program

COSTS = ("local_steps", "examples_trained", "flops", "bytes_down", "bytes_up")
_LOSS_BYTES = 4


@dataclass(frozen=True, eq=False)
class Tariff:
    """Prices a program's work, for each client at the size of its own tier.

    Attributes:
        program: Gives each client's batches.
        costs: Those of each tier. Most algorithms have one.
        tiers: Each client's position in `costs`, or None if there is one tier.
        hardware: The clients' devices, if any are simulated.
        model_bytes: The size of the whole model.
        unsent: By client index, the bytes of a message that are padding, or None.
        supplied: Clients that have this round's broadcast already.
    """

    program: Program
    costs: Sequence[ClientCosts]
    tiers: np.ndarray | None
    hardware: Hardware | None
    model_bytes: int
    unsent: np.ndarray | None = None
    supplied: np.ndarray | None = None

    def after_sending_to(self, clients: np.ndarray) -> "Tariff":
        """The same prices, but with nothing left for these clients to download."""
        return replace(self, supplied=clients)

    def table(self, plan: Plan, batch_plans: Sequence[BatchPlan] | None = None) -> Table:
        """A row for each client of a plan. `batch_plans` are the plan's, if they are at hand."""
        clients, main = plan.clients, self.program.main
        if batch_plans is None:
            batch_plans = [route.plan_batches(clients) for route in self.program.routes]
            batch_plans[main] = batch_plans[main]._replace(steps=plan.steps)
        steps = [batches.steps for batches in batch_plans]
        examples = [batches.examples for batches in batch_plans]
        bytes_down = self._own(clients, [one.bytes_down for one in self.costs])
        if self.supplied is not None:
            bytes_down = np.where(np.isin(clients, self.supplied), 0, bytes_down)
        bytes_up = self._own(clients, [one.bytes_up for one in self.costs])
        if self.unsent is not None:
            bytes_up = bytes_up - self.unsent[clients]
        return {
            "client": clients,
            "num_examples": self.program.splits["train"].sizes[clients],
            "delivered": plan.delivered,
            "local_steps": steps[main],
            "examples_trained": examples[main],
            "flops": self._own(clients, [one.flops(steps, examples) for one in self.costs]),
            "bytes_down": bytes_down,
            "bytes_up": bytes_up * plan.delivered,
        }

    def polling(self, clients: np.ndarray) -> Table:
        """What clients spend to report the model's loss on their training examples."""
        none = np.zeros(len(clients), np.int64)
        table = self.table(Plan(clients, none, none > 0))
        each = self._own(clients, [one.flops_of_a_loss for one in self.costs])
        return table | {"flops": each * table["num_examples"], "bytes_up": none + _LOSS_BYTES}

    def seconds(self, table: Table) -> np.ndarray | None:
        """The time that each row's FLOPs and bytes take, or None if no time is simulated."""
        if self.hardware is None or self.hardware.speeds is None:
            return None
        spent = (table[name] for name in ("flops", "bytes_down", "bytes_up"))
        return self.hardware.seconds(table["client"], *spent)

    def _own(self, clients: np.ndarray, by_tier: Sequence[float | np.ndarray]) -> np.ndarray:
        """Each client's value, from one for each tier."""
        if self.tiers is None:
            return np.full(len(clients), by_tier[0])
        rows = np.array([np.broadcast_to(one, len(clients)) for one in by_tier])
        return rows[self.tiers[clients], np.arange(len(clients))]
