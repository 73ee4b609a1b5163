"""Each of check_algorithm's checks catches an algorithm that has that fault and no other."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.engine import clients
from fedjax_sim.engine.state import stores
from fedjax_sim.runs.check import check_algorithm
from tests import support


def train(step):
    return (fs.Pass(begin=lambda _, client: jnp.zeros(()), step=step),)


def add(server, uploads, context):
    return server | {"total": server["total"] + uploads.mean}, {}


# Sound, and as cheap as an algorithm can be: it adds up a feature and counts each client's visits.
SOUND = fs.Algorithm(
    name="tally",
    init_server=lambda model, context: {"model": model, "total": 0.0},
    init_client=lambda model, context: {"visits": 0},
    broadcast=lambda server, client: server["total"],
    passes=train(lambda total, batch, client: total + batch.sum(lambda e: e.x[:, 0])),
    end=lambda total, client: fs.Upload(total, 1.0, {"visits": client.state["visits"] + 1}),
    update=add,
    global_model=lambda server, context: server["model"],
)


def check(algorithm, **options):
    data = support.federation(sizes=(1, 3, 4, 5, 7, 9))
    check_algorithm(algorithm, support.logreg(data), data, **options)


def test_a_sound_algorithm_passes_with_random_numbers_and_a_key_in_its_state():
    def noisy(server, uploads, context):
        noise = jax.random.normal(context.key)
        return server | {"total": server["total"] + uploads.sum + noise, "key": context.key}, {}

    def init(model, context):
        return SOUND.init_server(model, context) | {"key": context.key}

    algorithm = replace(SOUND, init_server=init, update=noisy, updates_when_empty=True)
    check_algorithm(algorithm, bytes_down=4, bytes_up=lambda parameters: parameters - 14)


CALLS = itertools.count()


def in_place(server, uploads, context):
    server["total"] = server["total"] + uploads.mean
    return server, {}


def growing(server, uploads, context):
    return server | {"total": jnp.append(server["total"], uploads.mean)}, {}


def branching(total, batch, client):
    return total + 1 if total < 2 else total


def centred_with_padding(total, batch, client):
    return total + batch.sum(lambda e: jnp.square(e.x[:, 0] - e.x[:, 0].mean()))


def per_step(total, client):
    return SOUND.end(total / client.steps, client)


FAULTS = {
    "is not pure: server state/total differs after round 1 when the run is repeated": {
        "receive": lambda message, client: message + next(CALLS)
    },
    "is not pure: server state/total differs from the start": {
        "init_server": lambda model, context: {"model": model, "total": np.random.random()}
    },
    "is not pure: round 1 changed total in the server state that it was given": {
        "update": in_place
    },
    "does not compile: Attempted boolean conversion": {"passes": train(branching)},
    "pass 'train' must keep its shapes and types, but carry goes from float32": {
        "passes": train(lambda total, batch, client: jnp.int32(1))
    },
    "does not compile: The numpy.ndarray conversion": {
        "diagnose": lambda server, context: {"total": np.sqrt(server["total"])}
    },
    r"server state must keep its shapes and types, but total goes from float32\[\] to float32\[2": {
        "update": growing
    },
    "client state must keep its shapes and types, but visits goes from int32": {
        "end": lambda total, client: fs.Upload(total, 1.0, {"visits": total})
    },
    "global model must keep its shapes and types, but params/head/bias": {
        "global_model": lambda server, context: fs.Model({}, {})
    },
    "depends on padding: server state/total differs after round 1": {
        "passes": train(centred_with_padding)
    },
    "does not stay finite in round 3, in which one client takes no steps": {"end": per_step},
    "does not stay finite in round 4, in which no update is delivered": {
        "updates_when_empty": True
    },
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(fs.UsageError, match=f"^tally.*({message})"):
        check(replace(SOUND, **FAULTS[message]))


@pytest.mark.parametrize("direction", ["bytes_down", "bytes_up"])
def test_other_bytes_than_expected_are_named(direction):
    with pytest.raises(fs.UsageError, match=f"{direction} is 4 .* and 84 was expected"):
        check(SOUND, **{direction: lambda parameters: 4 * parameters})


def test_rows_on_the_server_that_change_while_their_client_is_away_are_named():
    def decay_everyone(server, uploads, context):
        return server | {"memory": 0.9 * server["memory"]}, {}

    algorithm = replace(
        SOUND,
        init_server=lambda model, context: {"model": model, "total": 0.0, "memory": jnp.ones(6)},
        update=decay_everyone,
    )
    with pytest.raises(fs.UsageError, match="in round 1 and on the server/memory changed"):
        check(algorithm, server_rows=lambda server: {"memory": server["memory"]})
    with pytest.raises(fs.UsageError, match="a row for each of 6 clients"):
        check(algorithm, server_rows=lambda server: server["total"])


# No hook can see the chunk or another client's state, so these two faults go into the engine.


def test_a_dropped_client_whose_state_is_written_is_named(monkeypatch):
    def write_always(write):
        return lambda self, clients, rows, keep: write(self, clients, rows, np.ones_like(keep))

    for kind in (stores.Table, stores.Offloaded):
        monkeypatch.setattr(kind, "write", write_always(kind.write))
    with pytest.raises(fs.UsageError, match="was dropped in round 1 and visits changed"):
        check(SOUND)


def test_a_result_that_follows_the_chunk_size_is_named(monkeypatch):
    run = clients.ClientsPhase.__call__

    def skewed(self, *args):
        outcome = run(self, *args)
        uploads = outcome.uploads._replace(sum=outcome.uploads.sum * self.chunk_size)
        return outcome._replace(uploads=uploads)

    monkeypatch.setattr(clients.ClientsPhase, "__call__", skewed)
    with pytest.raises(fs.UsageError, match="depends on the chunk size: server state/total"):
        check(SOUND)


def test_wrong_arguments_are_refused():
    with pytest.raises(fs.UsageError, match=r"as in fedavg\(\), not a function"):
        check_algorithm(fs.fedavg)
    with pytest.raises(fs.UsageError, match="needs the data that the task was made for"):
        check_algorithm(SOUND, support.logreg(support.federation()))
