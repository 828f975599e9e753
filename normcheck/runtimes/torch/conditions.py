"""Recording the route of an exported program's call: the side that each `torch.cond` takes, and what decided it."""

from collections.abc import Collection, Iterator
from typing import Any

from torch.fx import GraphModule, Interpreter, Node

from normcheck.runtimes.torch.recording import source_of
from normcheck.runtimes.torch.route import Decision, Reading, Route
from normcheck.runtimes.torch.widening import operator_name, tensors_in

_COMPARES = frozenset(["eq", "ge", "gt", "le", "lt", "ne"])
_SHAPE_ONLY = frozenset(["sym_numel", "sym_size", "sym_stride"])


class ConditionFollower(Interpreter):  # type: ignore[misc]
    """Runs a graph, and its branches too, node by node. `inputs` are the user's."""

    def __init__(self, module: GraphModule, route: Route, inputs: Collection[str], key: str = "") -> None:
        super().__init__(module, garbage_collect_values=False)
        self._route, self._inputs, self._key = route, inputs, key

    def run_node(self, node: Node) -> Any:
        if operator_name(node.target) != "cond":
            result = super().run_node(node)
            self._route.largest = max([self._route.largest, *(tensor.numel() for tensor in tensors_in(result))])
            return result
        (condition, then, otherwise, operands), _ = self.fetch_args_kwargs_from_env(node)
        key, side = f"{self._key}/{node.name}", bool(condition)
        self._note(node, key, side)
        return ConditionFollower(then if side else otherwise, self._route, self._inputs, f"{key} {side}").run(*operands)

    def _note(self, node: Node, key: str, side: bool) -> None:
        place = (source_of(node) or node.name).partition(": ")[0]
        behind = list(_behind(node.args[0]))
        compared = [
            value
            for one in behind
            if operator_name(one.target) in _COMPARES
            for value in self.fetch_args_kwargs_from_env(one)[0]
        ]
        numbers = {float(value) for value in compared if isinstance(value, int | float)}
        read = {one.name for one in behind if one.op == "placeholder"}
        # In a branch, the placeholders are inner tensors of the graph around it.
        inputs = set(self._inputs) if self._key and read else read.intersection(self._inputs)
        if not inputs:
            self._route.decisions[key] = Decision(place, {side}, numbers)
            return
        sizes = (float(tensor.float().abs().max()) for tensor in tensors_in(compared) if tensor.numel())
        self._route.readings[key] = Reading(place, inputs, side, numbers, next(sizes, 0), must_vary=True)


def _behind(condition: object) -> Iterator[Node]:
    """The nodes whose values go into a condition, nearest first."""
    waiting = [condition] if isinstance(condition, Node) else []
    for node in waiting:
        yield node
        if operator_name(node.target) not in _SHAPE_ONLY:
            waiting += [source for source in node.all_input_nodes if source not in waiting]
