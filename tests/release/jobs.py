"""Seeded jobs whose cohorts, batches and costs must stay those of release 0.1.0.

The release ran this file to make the expected values, so it uses only public names.
"""

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_sim as fs
from tests.release.samples import COSTS, exact

SIZES = (1, 3, 4, 7, 9, 12, 13)
MOST_STEPS = 8
ROUNDS = 3

# Each job's Training, and its further arguments of Simulation.
BATCH_JOBS = {
    "two_epochs": ({"batch_size": 4, "local_epochs": 2}, {"seed": 0}),
    "steps_by_size": ({"batch_size": 3, "local_steps": 6}, {"seed": 3, "sampler": "size"}),
    "poisson": ({"batch_size": 5}, {"seed": 2, "sampler": "poisson"}),
}
# Each job's model, shape of an example, and algorithm.
COST_JOBS = {
    "fedavg": ("logreg", (6,), lambda: fs.fedavg()),
    "scaffold": ("mlp", (6,), lambda: fs.scaffold()),
    "qfedavg": ("logreg", (6,), lambda: fs.qfedavg()),
    "sketch": ("logreg", (40,), lambda: fs.fedprox() + fs.compression(rotate=True, bits=4)),
    "leaf_cnn": ("leaf_cnn", (8, 8, 1), lambda: fs.fedavg()),
}


def numbered_examples(shape):
    """Uneven clients, whose examples have their position on the client in the field `row`."""
    rng = np.random.default_rng(0)
    return fs.FederatedData.from_arrays(
        x=rng.normal(size=(sum(SIZES), *shape)).astype(np.float32),
        y=np.arange(sum(SIZES)) % 3,
        clients=np.repeat([f"c{index}" for index in range(len(SIZES))], SIZES),
        row=np.concatenate([np.arange(size, dtype=np.int32) for size in SIZES]),
    )


def batch_recorder():
    """An algorithm whose client state counts the uses of each example in each step of a round."""

    def no_uses(*_):
        return jnp.zeros((MOST_STEPS, max(SIZES)))

    def step(carry, batch, client):
        uses, index = carry
        counts = batch.sum(lambda examples: jax.nn.one_hot(examples["row"], max(SIZES)))
        return uses.at[index].set(counts), index + 1

    return fs.Algorithm(
        name="batch_recorder",
        init_server=lambda model, context: model,
        init_client=no_uses,
        broadcast=lambda model, client: model,
        passes=(fs.Pass(begin=lambda *_: (no_uses(), jnp.int32(0)), step=step),),
        end=lambda carry, client: fs.Upload(
            message=jnp.zeros(()), weight=client.size, state=carry[0]
        ),
        update=lambda model, uploads, context: (model, {}),
        global_model=lambda model, context: model,
    )


def drawn_batches(name):
    """For each round, the cohort in its order, and the rows in each of a client's batches."""
    training, options = BATCH_JOBS[name]
    data = numbered_examples((2,))
    task, training = fs.make_task("logreg", data), fs.Training(**training)
    sim = fs.Simulation(task, data, batch_recorder(), training, clients_per_round=3, **options)
    state, rounds = sim.init(), []
    for index in range(ROUNDS):
        cohort = np.asarray(sim.plan(index).clients).tolist()
        state, _ = sim.step(state)
        batches = [
            [np.repeat(np.arange(len(uses)), uses).tolist() for uses in steps if uses.any()]
            for steps in (np.asarray(sim.client_state(state, client), int) for client in cohort)
        ]
        rounds.append({"cohort": cohort, "batches": batches})
    return rounds


def counted_costs(name):
    """Each round's steps, examples, bytes and FLOPs, and the server's FLOPs."""
    model, shape, algorithm = COST_JOBS[name]
    data = numbered_examples(shape)
    task, training = fs.make_task(model, data), fs.Training(client_lr=0.01, batch_size=4)
    sim = fs.Simulation(task, data, algorithm(), training, clients_per_round=3, seed=5)
    state, rounds = sim.init(), []
    for _ in range(ROUNDS):
        state, metrics = sim.step(state)
        rounds.append({cost: exact(cost, metrics[cost]) for cost in COSTS})
    return {"rounds": rounds, "server_flops": exact("flops", sim.costs()["server_flops_per_round"])}
