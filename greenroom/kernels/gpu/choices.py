"""Where a kernel has several ways to do one job, such as tile sizes, this holds the way that tuning found fastest."""

from typing import Any, NamedTuple


class Decision(NamedTuple):
    name: str  # the kernel, and the shapes that the decision is for
    ways: tuple[Any, ...]  # the first is the default


class Choices:
    def __init__(self) -> None:
        self.chosen: dict[str, int] = {}  # by a decision's name, the index of its way
        self.asked: dict[str, Decision] = {}  # so that the tuner learns which decisions a call depends on

    def pick(self, decision: Decision) -> Any:
        self.asked[decision.name] = decision
        return decision.ways[self.chosen.get(decision.name, 0)]


def decision_among(name: str, default: Any, others: list[Any]) -> Decision:
    return Decision(name, tuple(dict.fromkeys([default, *others])))
