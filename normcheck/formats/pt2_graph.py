"""What the graph of a `.pt2` shows: what each value depends on, and which values suit each input."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from normcheck.formats.base import InputRole
from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.runtimes.torch.archive import DTYPES, Json, dimension

# Their result may share its memory with their first argument.
_VIEWS = {
    "_unsafe_view", "alias", "as_strided", "chunk", "contiguous", "detach", "diagonal", "expand", "expand_as",
    "flatten", "getitem", "movedim", "mT", "narrow", "numpy_T", "permute", "reshape", "reshape_as", "select", "slice",
    "split", "split_with_sizes", "squeeze", "swapaxes", "t", "to", "transpose", "type_as", "unbind", "unflatten",
    "unfold", "unsqueeze", "view", "view_as",
}  # fmt: skip
# Their result holds only values of their first argument.
_KEEPERS = _VIEWS | {
    "_to_copy", "cat", "clone", "constant_pad_nd", "flip", "gather", "index", "index_select", "masked_fill", "pad",
    "repeat", "repeat_interleave", "roll", "stack", "tile",
}  # fmt: skip
# The argument of which an operator reads only the shape or the type.
_SHAPE_ONLY = {
    **dict.fromkeys(("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"), "self"),
    **dict.fromkeys(("new_empty", "new_full", "new_ones", "new_zeros", "sym_numel", "sym_size"), "self"),
    **dict.fromkeys(("expand_as", "reshape_as", "type_as", "view_as"), "other"),
}
_RANDOM = {
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "poisson", "rand",
    "rand_like", "randint", "randint_like", "randn", "randn_like", "random", "randperm", "uniform",
}  # fmt: skip
# By operator and argument: the argument that is the table, and the argument or number that gives its axis.
_LOOKUPS: dict[tuple[str, str], tuple[str, str | int]] = {
    **dict.fromkeys([("embedding", "indices"), ("embedding_bag", "indices")], ("weight", 0)),
    **dict.fromkeys([("_embedding_bag", "indices"), ("_embedding_bag_forward_only", "indices")], ("weight", 0)),
    **{(name, "index"): ("self", "dim") for name in ("gather", "index_add", "index_copy", "index_select", "scatter")},
    **{(name, "index"): ("self", "dim") for name in ("index_fill", "scatter_add", "scatter_reduce")},
    **dict.fromkeys([("cross_entropy_loss", "target"), ("nll_loss_nd", "target")], ("self", 1)),
    ("take_along_dim", "indices"): ("self", "dim"),
}
_POSITIVE = InputRole(bounds=(0.1, 2.0))
_DOMAINS = {
    **dict.fromkeys([(name, "self") for name in ("log", "log10", "log2", "reciprocal", "rsqrt", "sqrt")], _POSITIVE),
    **dict.fromkeys([(name, "self") for name in ("acos", "asin", "atanh")], InputRole(bounds=(-0.9, 0.9))),
    ("div", "other"): _POSITIVE,
}
# A table whose length is a free size is taken to be this long.
_SHORTEST_TABLE = 2
_MOST_STEPS = 10_000


class Source(NamedTuple):
    """Something upstream of a value: an input, a random node, or a 16-bit precision that is computed or stored."""

    kind: Literal["input", "random", "computed", "stored"]
    name: str


class Node(NamedTuple):
    """One call of an operator, such as `add` for `torch.ops.aten.add_.Tensor`."""

    name: str
    operator: str
    is_in_place: bool
    arguments: dict[str, Json]
    outputs: list[str]
    bodies: list["Graph"]

    def constant(self, name: str, default: Any = None) -> Any:
        """An argument that is a plain number or flag, or a type's number."""
        kinds = ("as_int", "as_float", "as_bool", "as_scalar_type")
        return next((value for kind, value in self.arguments.get(name, {}).items() if kind in kinds), default)

    @property
    def draws(self) -> str | None:
        """How a message names it, if it draws random numbers."""
        if self.operator in _RANDOM:
            return f"{self.operator} {self.name!r}"
        chance = self.constant("p", self.constant("dropout", self.constant("dropout_p", 0)))
        trains = self.constant("train", self.constant("training", "attention" in self.operator))
        if trains and (chance or self.operator.startswith("rrelu")) and "norm" not in self.operator:
            return f"{self.operator} {self.name!r} in training mode"
        return None


class Graph:
    """A program's graph, or the body of one of its nodes."""

    def __init__(self, graph: Json) -> None:
        self.tensors: Json = graph["tensor_values"]
        self.inputs = [next(_names(argument), "") for argument in graph["inputs"]]
        self.nodes = list(map(_node, graph["nodes"]))
        self._readers: dict[str, list[tuple[Node, str, int]]] = defaultdict(list)
        for node in self.nodes:
            for key, argument in node.arguments.items():
                for place, name in enumerate(_names(argument)):
                    self._readers[name].append((node, key, place))

    def dtype(self, name: str) -> str:
        return DTYPES.get(self.tensors.get(name, {}).get("dtype"), "")

    def all_nodes(self) -> Iterator[tuple["Graph", Node]]:
        for node in self.nodes:
            yield self, node
            for body in node.bodies:
                yield from body.all_nodes()

    def upstream(self, inputs: list[str]) -> dict[str, frozenset[Source]]:
        """What lies upstream of each value, with all that is later written to its memory."""
        found: dict[str, frozenset[Source]] = defaultdict(frozenset)
        for name in self.inputs:
            if name in inputs:
                found[name] = frozenset([Source("input", name)])
            elif precision := NARROW_TYPES.get(self.dtype(name)):
                found[name] = frozenset([Source("stored", precision)])
        # The values that may share each one's memory, itself among them.
        sharing: dict[str, list[str]] = {}
        for node in self.nodes:
            unread = _SHAPE_ONLY.get(node.operator)
            read = [name for key, one in node.arguments.items() if key != unread for name in _names(one)]
            parts = [(self, node), *(part for body in node.bodies for part in body.all_nodes())]
            sources = frozenset().union(*(found[name] for name in read), *(one._own(it) for one, it in parts))
            found.update(dict.fromkeys(node.outputs, sources))
            written = read if any(inner.is_in_place for _, inner in parts[1:]) else read[: node.is_in_place]
            for alias in (alias for name in written for alias in sharing.get(name, [name])):
                found[alias] |= sources
            if read and (node.is_in_place or node.operator in _VIEWS):
                group = sharing.setdefault(read[0], [read[0]])
                group += node.outputs
                sharing |= dict.fromkeys(node.outputs, group)
        return found

    def _own(self, node: Node) -> Iterator[Source]:
        if draws := node.draws:
            yield Source("random", draws)
        moves = node.operator in _KEEPERS - {"_to_copy", "to", "type_as"} or node.operator == "embedding"
        for name in () if moves else node.outputs:
            if precision := NARROW_TYPES.get(self.dtype(name)):
                yield Source("computed", precision)

    def role(self, name: str) -> InputRole:
        """An input's role, by the operators that its values reach unchanged, or only shifted or negated."""
        is_float, rank = "float" in self.dtype(name), len(self.tensors[name]["sizes"])
        found, waiting, seen = list[InputRole](), [_Use(self, name)], set[_Use]()
        while waiting and len(seen) < _MOST_STEPS:
            if (use := waiting.pop(0)) not in seen:
                seen.add(use)
                for node, key, place in use.graph._readers[use.name]:
                    waiting += use.onward(node, key, place)
                    found += use.roles(node, key, place, is_float=is_float, rank=rank)
        if tables := [role.table_size for role in found if role.table_size]:
            return InputRole(table_size=min(tables), distinct=any(role.distinct for role in found))
        # What an operator does with a mask says more than that it was made a boolean.
        return min(found, key=lambda role: role.mask and role.marks_padding is None, default=InputRole())


class _Use(NamedTuple):
    """A value that holds an input's values plus an offset. If it is `negated`, it is true where the input is 0."""

    graph: Graph
    name: str
    offset: int = 0
    negated: bool = False

    def onward(self, node: Node, key: str, place: int) -> Iterator["_Use"]:
        operator, other = node.operator, node.constant("other")
        if node.bodies:
            # A body's inputs are the last of the values that its node takes.
            taken = [name for argument in node.arguments.values() for name in _names(argument)]
            for body in node.bodies:
                pairs = zip(reversed(taken), reversed(body.inputs), strict=False)
                yield from (self._replace(graph=body, name=inner) for outer, inner in pairs if outer == self.name)
            return
        if operator in ("__and__", "bitwise_and", "logical_and") or (operator == "where" and key != "condition"):
            onward = self
        elif key != next(iter(node.arguments)):
            return
        elif operator in _KEEPERS or (operator, other) in (("ne", 0), ("eq", 1), ("gt", 0)):
            onward = self
        elif operator in ("bitwise_not", "logical_not") or (operator, other) in (("eq", 0), ("ne", 1), ("rsub", 1)):
            onward = self._replace(negated=not self.negated)
        elif operator in ("add", "sub") and isinstance(other, int):
            onward = self._replace(offset=self.offset + (other if operator == "add" else -other))
        else:
            return
        yield from (onward._replace(name=name) for name in node.outputs)

    def roles(self, node: Node, key: str, place: int, *, is_float: bool, rank: int) -> Iterator[InputRole]:
        operator, is_bool = node.operator, self.graph.dtype(self.name) == "bool"
        if not is_bool and not self.negated and (size := self._table(node, key, place)):
            writes = operator in ("index_copy", "index_put", "scatter")
            yield InputRole(table_size=max(1, size - max(self.offset, 0)), distinct=writes)
        if self.offset:
            return
        if (operator, key) in _DOMAINS and not self.negated:
            role = _DOMAINS[operator, key]
            yield role if is_float else replace(role, bounds=(1, 8))
        if is_float and rank > 2:
            return
        if is_bool and (operator, key) == ("masked_fill", "mask"):
            yield InputRole(mask=True, marks_padding=not self.negated)
        elif is_bool and key == "attn_mask":
            yield InputRole(mask=True, marks_padding=self.negated)
        elif (is_bool or self.negated) and rank > 1 and not is_float:
            yield InputRole(mask=True)
        elif self.negated and operator == "mul" and abs(node.constant("other", 0)) >= 1000:
            yield InputRole(mask=True, marks_padding=False)
        elif operator in ("ge", "gt", "le", "lt") and rank == 1 and not is_float and node.constant("other") is None:
            yield InputRole(length=0)

    def _table(self, node: Node, key: str, place: int) -> int | None:
        """The length of the axis that an argument indexes."""
        if node.operator == "one_hot":
            return max(int(node.constant("num_classes", 0)), 0)
        if node.operator in ("index", "index_put") and key == "indices":
            items = next(iter(node.arguments[key].values()))
            table, axis = "self", [at for at, item in enumerate(items) if "as_none" not in item][place]
        elif (node.operator, key) in _LOOKUPS:
            table, which = _LOOKUPS[node.operator, key]
            axis = node.constant(which, 0) if isinstance(which, str) else which
        else:
            return None
        sizes = self.graph.tensors[next(_names(node.arguments[table]))]["sizes"]
        size = dimension(sizes[min(axis, len(sizes) - 1)]) if sizes else 1
        return size if isinstance(size, int) else _SHORTEST_TABLE


def _node(node: Json) -> Node:
    parts = node["target"].split(".")
    name = parts[3] if parts[:2] == ["torch", "ops"] and len(parts) > 3 else parts[-1]
    is_in_place = name.endswith("_") and (not name.endswith("__") or name.startswith("__i"))
    # The arguments of a node with bodies have no names.
    arguments = {one["name"] or str(place): one["arg"] for place, one in enumerate(node["inputs"])}
    outputs = [name for argument in node["outputs"] for name in _names(argument)]
    bodies = [Graph(one["as_graph"]["graph"]) for one in arguments.values() if "as_graph" in one]
    operator = name if name.endswith("__") else name.removesuffix("_")
    return Node(node.get("name") or next(iter(outputs), name), operator, is_in_place, arguments, outputs, bodies)


def _names(argument: object) -> Iterator[str]:
    """The values that an argument refers to."""
    if isinstance(argument, list):
        for item in argument:
            yield from _names(item)
    elif isinstance(argument, dict) and "as_graph" not in argument:
        for key, item in argument.items():
            yield from [item] if key in ("name", "as_name") and isinstance(item, str) else _names(item)
