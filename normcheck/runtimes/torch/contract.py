"""The sizes for which an exported program holds. At others its graph may run, and give an answer that is wrong."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from normcheck.runtimes.torch import archive, formulas
from normcheck.runtimes.torch.archive import Json


class Contract:
    """A program's fixed sizes, the ranges of its free ones, and the conditions that its export assumed."""

    def __init__(self, program: Json) -> None:
        graph = program["graph_module"]["graph"]
        self._inputs = [archive.describe(name, one, graph) for name, one in archive.user_inputs(program).items()]
        self._ranges = archive.size_ranges(program)
        self._guards: list[str] = program.get("guards_code", [])
        self._paths = archive.input_paths(program)
        self._taken: set[tuple[tuple[int, ...], ...]] = set()

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Raise `ValueError` for shapes that the program was not exported for."""
        key = tuple(tuple(shapes[info.name]) for info in self._inputs)
        if key in self._taken:
            return
        axes: dict[str, int] = {}
        for info, shape in zip(self._inputs, key, strict=True):
            if len(shape) != len(info.shape or ()):
                raise ValueError(f"input {info.name!r} was exported as {info}")
            for declared, size in zip(info.shape or (), shape, strict=True):
                if size != (axes.setdefault(declared, size) if isinstance(declared, str) else declared or size):
                    raise ValueError(f"input {info.name!r} was exported as {info}")
        for symbol, size in formulas.bind(axes).items():
            if not formulas.is_within(size, limits := self._ranges.get(symbol, (0, None))):
                raise ValueError(f"{symbol} is {size}, and the program takes {formulas.spelt_range(limits)}")
        for guard in self._guards:
            if not self._holds(guard, shapes):
                raise ValueError(f"the program was exported for sizes where {guard}")
        self._taken.add(key)

    def _holds(self, guard: str, shapes: Mapping[str, Sequence[int]]) -> bool:
        """A guard is Python, such as `L['x'].size()[1] % 2 == 0`. One that is not only about sizes is passed over."""
        with suppress(ValueError, LookupError):
            pattern = r"(L(?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]"
            numbers = re.sub(pattern, lambda found: str(shapes[self._paths[found[1]]][int(found[2])]), guard)
            return bool(formulas.evaluate(numbers, {}))
        return True
