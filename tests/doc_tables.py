"""The docs' tables that come from the code. `python -m tests.doc_tables` writes them anew."""

import re
from collections import defaultdict
from functools import partial
from itertools import combinations
from pathlib import Path

import fedjax_sim as fs
from fedjax_sim.algos.catalog import ALGORITHMS, FAMILIES, SYMBOLS
from fedjax_sim.engine.plan.sampling import Planner
from fedjax_sim.engine.program import Program
from fedjax_sim.engine.shapes import Shapes
from tests.algos.test_conformance import CASES, linear
from tests.support import STRUCTURES

DOCS = Path(__file__).parent.parent / "docs"
OWN_ROUND = ("centralized", "local", "mocha", "fcfl", "tramark")
VARIANTS = [name for name in ALGORITHMS if name not in (*OWN_ROUND, *STRUCTURES)]
# By their names in the table: the stage, or else what the planner is given.
STAGES = {
    "privacy": partial(fs.privacy, clip=1.0, noise=1.0, rate=0.5),
    "DP-SGD": partial(fs.example_privacy, clip=1.0, noise=1.0),
    "secure sum": fs.secure_aggregation,
    "sketch": partial(fs.compression, rotate=True, keep=0.5, bits=4),
    "top-k": partial(fs.compression, top_k=0.5),
    "robust": partial(fs.robust, "krum"),
    "flipped labels": partial(fs.faults, "labels"),
    "faulty updates": partial(fs.faults, "noise", scale=1.0),
    "collusion": partial(fs.faults, "alie"),
}
PLANS = {
    "devices": {"fleet": fs.Fleet("lognormal")},
    "dropout or deadline": {"fleet": fs.Fleet(dropout=0.5)},
    "sampler": {"sampler": "size"},
}


def shapes_of(algorithm, task, data, fleet=None):
    training = fs.Training(batch_size=4).with_defaults(algorithm.defaults)
    timed = algorithm.schedule is not None
    hardware = (fleet or fs.Fleet()).equip(data, timed=timed) if fleet or timed else None
    return Shapes(Program.on(data, algorithm, task, training, hardware)), hardware


def trace(algorithm, task, data, fleet=None, sampler=None):
    """Both phases of a round and its plan, with nothing compiled."""
    shapes, hardware = shapes_of(algorithm, task, data, fleet)
    Planner(algorithm, None, sampler or algorithm.sampler, shapes.tariff(hardware), 0).draw(0, 0)
    if not (fleet or sampler):  # which no hook sees
        shapes.hparams_read(3)  # it traces every hook


def reason_of(error):
    text = re.sub(r"^in \w+, ", "", str(error).split(": ", 1)[-1])
    text = re.sub(r"^\w+ defines", "it defines", text)
    return text[0].upper() + text[1:]


def listed(names):
    return ", ".join(f"`{name}`" if name in ALGORITHMS else name for name in names)


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def grouped(pairs):
    """The pairs' first members, joined where they have the same partners, with those partners."""
    partners, groups = defaultdict(list), defaultdict(list)
    for first, second in pairs:
        partners[first].append(second)
    for first, seconds in partners.items():
        groups[tuple(seconds)].append(first)
    return [(listed(firsts), listed(seconds)) for seconds, firsts in groups.items()]


def methods():
    rows = []
    for family, members in FAMILIES.items():
        rows.append([f"**{family}**", *[""] * 5])
        for one in members:
            hparams = (
                one.hparams if len(one.hparams) < 6 else [h.split("=")[0] for h in one.hparams]
            )
            hparams = ", ".join(f"`{each}`" for each in hparams)
            rows.append(
                [
                    f"`{one.name}`",
                    one.purpose,
                    hparams,
                    f"{one.down}, {one.up}",
                    one.server,
                    one.client,
                ]
            )
    header = ["Name", "What it does", "Hyperparameters", "Down, up", "Server state", "Client state"]
    return f"{SYMBOLS}\n\n{table(header, rows)}"


def combinations_of_methods():
    by_reason, refused, rows = defaultdict(list), set(), []
    for a, b in combinations(VARIANTS, 2):
        try:
            ALGORITHMS[a]() + ALGORITHMS[b]()
        except fs.UsageError as error:
            by_reason[reason_of(error)].append((a, b) if str(error).split()[0] == a else (b, a))
            refused.add((a, b))
    for reason, pairs in by_reason.items():
        members = [name for name in VARIANTS if any(name in pair for pair in pairs)]
        if reason.startswith(("Both", "They")):  # in which neither of the two is the subject
            if refused.issuperset(combinations(members, 2)):
                rows.append([listed(members), "each other", reason])
                continue
            count = {name: sum(name in pair for pair in pairs) for name in members}
            pairs = [sorted(pair, key=count.get, reverse=True) for pair in pairs]
        rows += [[*group, reason] for group in grouped(pairs)]
    return table(["Method", "With", "Reason"], rows)


def pairings_with_conditions():
    by_reason = defaultdict(list)

    def attempt(condition, other, algorithm, problem):
        try:
            stage = STAGES.get(condition)
            trace(
                algorithm + stage() if stage else algorithm, *problem(), **PLANS.get(condition, {})
            )
        except fs.UsageError as error:
            by_reason[reason_of(error)].append((condition, other))

    for condition in (*STAGES, *PLANS):
        for name, factory in ALGORITHMS.items():
            attempt(condition, name, factory(**CASES[name].hparams), CASES[name].problem)
        for first in list(STAGES)[: [*STAGES, *PLANS].index(condition)]:
            attempt(condition, first, STAGES[first](), linear)
    rows = [[*group, reason] for reason, pairs in by_reason.items() for group in grouped(pairs)]
    return table(["Condition", "With", "Reason"], rows)


TABLES = {
    methods: "algorithms.md",
    combinations_of_methods: "algorithms.md",
    pairings_with_conditions: "conditions.md",
}


def with_table(make):
    """A table's page as it is, and with that table made anew."""
    text = (DOCS / TABLES[make]).read_text(encoding="utf-8")
    before, mark, rest = text.partition(f"<!-- tests.doc_tables: {make.__name__} -->\n")
    return text, before + mark + make() + rest[rest.index("<!-- end -->") :]


if __name__ == "__main__":
    for make, page in TABLES.items():
        (DOCS / page).write_text(with_table(make)[1], encoding="utf-8")
