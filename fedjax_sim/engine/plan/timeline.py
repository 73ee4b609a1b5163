"""Plans that depend on the rounds before them, by their round's number."""

from collections import deque
from collections.abc import Callable, Iterator

from fedjax_sim.core.plan import Plan

_MOST_PLANS, _MOST_CLIENTS = 2**11, 2**19  # kept at once: more than the blocks that are under way


class Timeline:
    """Goes through a seed's plans in order, and keeps the latest.

    Simulated time does not depend on the weights, so the plans up to any round can be drawn again.
    That is how a resumed run gets its clock and its clients at work back, with nothing saved.
    """

    def __init__(self, plans: Callable[[int], Iterator[Plan]]) -> None:
        self._plans, self._seed = plans, -1
        self._latest: deque[Plan] = deque()
        self._drawn = self._clients = 0

    def at(self, seed: int, round: int) -> Plan:
        if seed != self._seed or round < self._drawn - len(self._latest):
            self._next, self._drawn, self._clients = self._plans(seed), 0, 0
            self._latest.clear()
        self._seed = -1  # until this call returns, since an error ends the iterator
        while self._drawn <= round:
            self._keep(next(self._next))
        self._seed = seed
        return self._latest[round - self._drawn]

    def _keep(self, plan: Plan) -> None:
        latest = self._latest
        while len(latest) >= _MOST_PLANS or (len(latest) > 2 and self._clients > _MOST_CLIENTS):
            self._clients -= len(latest.popleft().clients)
        latest.append(plan)
        self._drawn, self._clients = self._drawn + 1, self._clients + len(plan.clients)
