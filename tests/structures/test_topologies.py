"""Gossip and hierarchies, against dense mixing matrices and loops in NumPy."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import fedjax_sim as fs
from fedjax_sim.algos.structures import graphs
from fedjax_sim.core import trees
from fedjax_sim.core.federation import Roster
from tests import quadratics
from tests.algos.loops import LR, sgd, sizes
from tests.support import (
    assert_close,
    batches,
    federation,
    gradient,
    logreg,
    matrix,
    run,
    simulate,
    slow,
)

BYTES = 4 * 21
KITE = [(0, 1), (0, 2), (0, 3), (1, 2), (3, 4), (4, 5), (4, 6)]


def graph(name, nodes):
    return graphs.topology_of(name)[1](Roster(np.arange(nodes), np.ones(nodes), *[None] * 4))


def as_matrix(one, active=None):
    active = np.ones(one.nodes, bool) if active is None else active
    return np.asarray(graphs.mix(one.links(), jnp.asarray(active), jnp.eye(one.nodes)), float)


def metropolis(edges, active):
    w, degree = np.zeros((len(active),) * 2), np.bincount(np.ravel(edges))
    for i, j in edges:
        if active[i] and active[j]:
            w[i, j] = w[j, i] = 1 / (1 + max(degree[i], degree[j]))
    return w + np.diag(1 - w.sum(axis=1))


@pytest.fixture
def kite(tmp_path):
    rows = "".join(f"c{i},c{j}\n" for i, j in [*KITE, (1, 0), (2, 2)])
    (file := tmp_path / "edges.csv").write_text("source,target\n" + rows)
    return file


def test_the_weights_of_a_ring_and_of_a_complete_graph():
    ring = as_matrix(graph("ring", 9))
    assert ring[ring > 0] == pytest.approx([1 / 3] * 27, abs=1e-6)
    assert np.linalg.eigvalsh(ring)[-2] == pytest.approx((1 + 2 * np.cos(2 * np.pi / 9)) / 3)
    assert as_matrix(graph("complete", 9)) == pytest.approx(np.full((9, 9), 1 / 9), abs=1e-6)
    active, pairs = np.arange(9) % 4 > 0, [(i, j) for i in range(9) for j in range(i)]
    assert_close(as_matrix(graph("complete", 9), active), metropolis(pairs, active))
    assert_close(as_matrix(graph("ring", 1)), np.eye(1))


@pytest.mark.parametrize(
    ("name", "nodes", "degree"),
    [("torus", 12, 4), ("random:3", 12, 3), ("random:2", 12, 2), ("random:11", 12, 11)],
)
def test_a_named_graph_is_regular_and_connected(name, nodes, degree):
    one = graph(name, nodes)
    w = as_matrix(one)
    assert set(one.neighbours(np.ones(nodes, bool))) == {degree}
    assert_close(w, w.T)
    assert w.sum(axis=1) == pytest.approx(1, abs=1e-6)
    assert np.linalg.eigvalsh(w)[-2] < 0.99


def dpsgd(w, x, active, steps, memory):
    return w @ x - LR * np.array(
        [on * gradient_of(y, s[0]) for on, y, s in zip(active, x, steps, strict=True)]
    )


def dfedavgm(w, x, active, steps, memory):
    trained = [sgd(y.reshape(7, 3), s, momentum=0.9).ravel() for y, s in zip(x, steps, strict=True)]
    return w @ np.where(active[:, None], trained, x)


def tracking(w, x, active, steps, memory):
    """As in the paper, which mixes the trackers of the last round with its weights."""
    new = np.array([gradient_of(y, s[0]) for y, s in zip(x, steps, strict=True)])
    last_w, s, g = memory.get("last", (w, 0 * x, 0 * x))
    new = np.where(active[:, None], new, g)
    s = last_w @ s + new - g
    assert s.mean(axis=0) == pytest.approx(new.mean(axis=0))
    memory["last"] = w, s, new
    return w @ x - LR * active[:, None] * s


def gradient_of(y, batch):
    return gradient(y.reshape(7, 3), *batch).ravel()


@pytest.mark.parametrize(
    ("method", "rule", "vectors"),
    [
        slow(fs.gossip_sgd, dpsgd, 1),
        slow(fs.dfedavgm, dfedavgm, 1),
        (fs.gradient_tracking, tracking, 2),
    ],
)
def test_every_node_matches_a_numpy_loop_while_some_drop_out(
    method, rule, vectors, kite, one_and_four_devices
):
    sim = simulate(method(topology=kite), clients_per_round=6, fleet=fs.Fleet(dropout=0.2))
    state, memory = sim.init(), {}
    x = np.tile(first := matrix(sim.model(state).params).ravel(), (7, 1))
    for round in range(5):
        plan = sim.plan(round)
        active = np.isin(np.arange(7), plan.clients[plan.delivered])
        w = metropolis(KITE, active)
        x = rule(w, x, active, [batches(sim, round, i) for i in range(7)], memory)
        state, metrics = sim.step(state)
        links = np.count_nonzero(w - np.diag(np.diag(w)), axis=1)[plan.clients]
        assert metrics.by_client["bytes_up"].tolist() == (vectors * BYTES * links).tolist()
        assert metrics["bytes_down"] == metrics["bytes_up"]
        spread = np.square(x - x.mean(axis=0)).sum() / 7
        assert metrics["consensus_distance"] == pytest.approx(spread, rel=1e-3)
    found = np.array([matrix(sim.model(state, i).params).ravel() for i in range(7)])
    assert_close(found - first, x - first, 1e-4)
    assert_close(matrix(sim.model(state).params).ravel() - first, x.mean(axis=0) - first, 1e-4)


@pytest.mark.slow
def test_tracking_reaches_the_optimum_at_a_constant_rate_and_plain_gossip_does_not():
    data, task = quadratics.problem()

    def errors(method):
        sim = simulate(method, data, task)
        state, _ = run(sim, 300)
        models = np.array([sim.model(state, i).params["y"] for i in range(4)])
        return np.abs(models - quadratics.OPTIMUM).max()

    assert errors(fs.gradient_tracking()) < 1e-4 and errors(fs.gossip_sgd()) > 0.1


@pytest.mark.slow
def test_dfedavgm_on_a_complete_graph_is_fedavg_with_equal_weights():
    data, training = federation((8,) * 4), fs.Training(batch_size=4, client_momentum=0.5)
    gossip = simulate(fs.fedprox() + fs.dfedavgm(momentum=0.5, topology="complete"), data)
    star = simulate(fs.fedprox(), data, training=training)
    assert_close(gossip.model(run(gossip, 3)[0], 2), star.model(run(star, 3)[0]))


def test_a_ring_by_hand():
    """A model takes each node 1 second to download, and 1, 2, 3 or 4 to upload."""
    speeds = {
        "download_bytes_per_second": BYTES,
        "upload_bytes_per_second": BYTES / np.arange(1, 5),
    }
    fleet = fs.Fleet(flops_per_second=1e30, dropout=[0, 0, 0, 0], **speeds)
    table, totals = simulate(fs.gossip_sgd(), federation((4,) * 4), fleet=fleet).plan(0).charges
    assert table["bytes_up"].tolist() == table["bytes_down"].tolist() == [2 * BYTES] * 4
    assert (table["simulated_seconds"].tolist(), totals) == (
        [4, 6, 8, 10],
        {"simulated_seconds": 10},
    )
    fleet = replace(fleet, dropout=[0, 0, 0, 1])
    table, totals = simulate(fs.gossip_sgd(), federation((4,) * 4), fleet=fleet).plan(0).charges
    assert table["bytes_up"].tolist() == [BYTES, 2 * BYTES, BYTES, 0]
    assert table["simulated_seconds"] == pytest.approx([2, 6, 4, 0])


@pytest.mark.parametrize("topology", ["ring", "complete"])
def test_memory_is_linear_in_the_nodes(topology):
    sim = simulate(fs.gossip_sgd(topology=topology), federation((1,) * 2000))
    assert trees.nbytes(sim.engine.shapes.initial.server) <= 2001 * (BYTES + 2 * 12)


@pytest.mark.slow
def test_a_run_scores_the_nodes_and_their_mean_and_saves_the_mean(tmp_path):
    data = federation((4, 0, 7, 12, 5))  # the second is no node, and gets the mean
    settings = {"data": data, "model": "logreg", "rounds": 3, "out": tmp_path}
    summary = fs.train(algorithm="dfedavgm", topology="ring", client_lr=0.2, **settings)
    loaded = fs.load_run(tmp_path, data=data)
    models = [matrix(loaded.model(i).params) for i in range(5)]
    mean = np.mean(models[:1] + models[2:], axis=0)
    assert_close([matrix(loaded.model().params), models[1]], [mean, mean])

    def loss(models):
        losses = []
        for client, w in enumerate(models):
            own = data.splits["test"].client(client)
            z = own["x"] @ w[:-1] + w[-1]
            losses += list(np.log(np.exp(z).sum(axis=1)) - z[np.arange(len(z)), own["y"]])
        return pytest.approx(np.mean(losses), rel=1e-5)

    assert (summary["test_loss"], summary["global_model_test_loss"]) == (
        loss(models),
        loss([mean] * 5),
    )


GROUPS = np.array(["north", "south", "north", "east", "south", "north", "south"])


def test_a_hierarchy_matches_a_numpy_loop_and_a_hand_calculation(one_and_four_devices):
    data = replace(federation(), groups=GROUPS)
    speeds = {"download_bytes_per_second": BYTES, "upload_bytes_per_second": BYTES / 2}
    fleet = fs.Fleet(flops_per_second=1e30, **speeds)
    method = fs.hierfavg(k2=3, edge_bytes_per_second=BYTES / 5)
    sim = simulate(method, data, logreg(federation()), fleet=fleet)
    state, rows = sim.init(), []
    first = matrix(sim.model(state).params)
    edges = dict.fromkeys(GROUPS, first)
    for round in range(7):
        clients = sim.plan(round).clients
        for name, w in edges.items():
            if len(own := clients[GROUPS[clients] == name]):
                ys = [sgd(w, batches(sim, round, i)) for i in own]
                edges[name] = np.average(ys, axis=0, weights=sizes(sim, own))
        cloud = np.average([edges[name] for name in GROUPS], 0, sizes(sim, np.arange(7)))
        edges = dict.fromkeys(edges, cloud) if round % 3 == 2 else edges
        state, metrics = sim.step(state)
        assert_close(matrix(sim.model(state).params) - first, cloud - first, 1e-4)
        rows.append([metrics[name] for name in ("simulated_seconds", "bytes_up", "edge_bytes_up")])
    assert rows[:3] == [[3, 4 * BYTES, 0], [3, 4 * BYTES, 0], [3 + 10, 4 * BYTES, 3 * BYTES]]


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "cohort"), [({"k2": 1, "edges": 3}, 7), ({"edges": 1}, 3)])
def test_a_flat_hierarchy_is_fedavg(settings, cohort):
    sims = [
        simulate(one, clients_per_round=cohort) for one in (fs.hierfavg(**settings), fs.fedavg())
    ]
    assert_close(*(sim.model(run(sim, 4)[0]) for sim in sims))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            "c0,c1\nc1,c2\nc3,c4\nc4,c5\nc5,c6",
            "not connected: no path leads from the client 'c0' to 'c3'",
        ),
        ("c0,c1\nc1,c9", "line 3, client 'c9': the data has no such client"),
        ("c0,c1\nc1,", "line 3"),
    ],
)
def test_a_wrong_table_of_edges_is_refused(rows, message, tmp_path):
    (file := tmp_path / "edges.csv").write_text(f"source,target\n{rows}\n")
    with pytest.raises(fs.UsageError, match=message):
        simulate(fs.gossip_sgd(topology=file))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (lambda: fs.gossip_sgd(topology="rnig"), {}, "ring"),
        (lambda: fs.gossip_sgd(topology="absent.csv"), {}, "Cannot read the topology"),
        (lambda: fs.gossip_sgd(topology="torus"), {}, "7 nodes make only one row"),
        (lambda: fs.gossip_sgd(topology="random:3"), {}, "one of the two must be even"),
        (lambda: fs.gossip_sgd() + fs.scaffold(), {}, "no server takes a step"),
        (fs.gossip_sgd, {"fleet": fs.Fleet("equal", deadline=1)}, "no server ends its rounds"),
        (fs.gossip_sgd, {"training": fs.Training(server_lr=2)}, "has no server step"),
        (fs.dfedavgm, {"training": fs.Training(client_momentum=0.5)}, "its own momentum"),
        (fs.gossip_sgd, {"sampler": "power_of_choice"}, "no server hears from its nodes"),
        (fs.hierfavg, {}, "have no groups"),
        (lambda: fs.hierfavg(edges=8), {}, "only 7 clients"),
    ],
)
def test_refusals(method, options, message):
    with pytest.raises(fs.UsageError, match=message):
        simulate(method(), **options)
