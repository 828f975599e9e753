"""PyTorch's exported programs, as `torch.export.save` writes them. Only the archive's JSON is read."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from normcheck.errors import InputError
from normcheck.formats.base import Format, InputRole, ModelInfo
from normcheck.formats.narrowing import NARROW_TYPES, Narrowing
from normcheck.formats.pt2_graph import Graph, Source
from normcheck.runtimes.torch import archive, formulas
from normcheck.runtimes.torch.archive import Json
from normcheck.signature import Signature, TensorInfo

PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".ptl", ".torchscript")
# Before it used archives, `torch.save` began each file with a pickle of this number.
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read(path: Path, config: Path | None) -> ModelInfo:
    with ZipFile(path) as file:
        program = archive.read_program(file)
    saved = program["graph_module"]["graph"]
    graph, given, returned = Graph(saved), archive.user_inputs(program), archive.user_outputs(program)
    if not returned:
        raise InputError("its program returns no tensor.")
    inputs = tuple(archive.describe(name, argument, saved) for name, argument in given.items())
    symbols = [name for info in inputs for size in info.shape or () for name in formulas.symbols_in(str(size))]
    ranges = archive.size_ranges(program)

    def described(name: str, argument: Json) -> TensorInfo:
        """Only the inputs' symbols are kept. Others stand for sizes that depend on values."""
        info = archive.describe(name, argument, saved)
        sizes = (size if {*formulas.symbols_in(str(size))} <= {*symbols} else None for size in info.shape or ())
        return replace(info, shape=tuple(sizes))

    outputs = tuple(described(output.name, output.argument) for output in returned)
    inner = [name for name in graph.tensors if name not in graph.inputs]
    upstream = graph.upstream(list(given))
    sources = {name: upstream[name] for name in inner}
    sources |= {output.name: upstream[archive.value_name(output.argument) or ""] for output in returned}
    reached = {source for output in returned for source in sources[output.name]}
    return ModelInfo(
        Signature(inputs, outputs),
        inner={name: described(name, {"as_tensor": {"name": name}}) for name in inner},
        unused_inputs=frozenset(name for name in given if Source("input", name) not in reached),
        roles={name: role for name in given if (role := _role(name, graph, saved)) != InputRole()},
        precision=_precision(graph, list(given)),
        narrowing={name: found for name, own in sources.items() if (found := _narrowing(own)) != Narrowing()},
        has_conditions=any(node.operator == "cond" for _, node in graph.all_nodes()),
        random=frozenset(name for name, own in sources.items() if any(one.kind == "random" for one in own)),
        random_operators=tuple(draws for _, node in graph.all_nodes() if (draws := node.draws)),
        sized_by_values=frozenset(info.name for info in outputs if None in (info.shape or ())),
        size_ranges={symbol: ranges.get(symbol, (0, None)) for symbol in symbols},
        traced_sizes=_traced_sizes(graph, list(given)),
        invented_names=frozenset(output.name for output in returned if not output.is_named),
    )


def refuse_pickle(filename: str, path: Path) -> None:
    """Refuse what `torch.save` or TorchScript wrote. Reading it would run its code, and weights alone are no model."""
    names: set[str] = set()
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"PK"):
        with suppress(BadZipFile, OSError, ValueError, NotImplementedError), ZipFile(path) as zipped:
            names = set(archive.members(zipped))
    is_pickle = head.startswith(b"\x80") and (_OLD_MAGIC in head or filename.lower().endswith(PICKLE_SUFFIXES))
    if "constants.pkl" in names:
        raise InputError(
            f"{filename} is TorchScript, which normcheck does not read. Export the module that it was made from, "
            f"and give that file: {archive.HOW_TO_SAVE}"
        )
    if is_pickle or "data.pkl" in names:
        raise InputError(
            f"{filename} is a pickle of PyTorch's, which normcheck does not open. Load the model in Python, export "
            f"it, and give that file: {archive.HOW_TO_SAVE}"
        )


def _role(name: str, graph: Graph, saved: Json) -> InputRole:
    if name in graph.tensors:
        return graph.role(name)
    # A whole number that the export left free is most often a size. It was traced with a valid one.
    size = saved["sym_int_values"].get(name, {})
    return InputRole(values=(hint,)) if (hint := _hint(size)) is not None else InputRole()


def _hint(size: Json) -> int | None:
    hint = (size.get("as_expr", {}).get("hint") or {}).get("as_int")
    return None if hint is None else int(hint)


def _traced_sizes(graph: Graph, inputs: list[str]) -> dict[str, int]:
    sizes = [size for name in inputs for size in graph.tensors.get(name, {}).get("sizes", ())]
    pairs = ((archive.dimension(size), _hint(size)) for size in sizes)
    traced = {name: hint for name, hint in pairs if isinstance(name, str) and hint is not None}
    return traced | formulas.bind(traced)


def _narrowing(sources: frozenset[Source]) -> Narrowing:
    computed = (Narrowing(computed=one.name) for one in sources if one.kind == "computed")
    return Narrowing.joined([*computed, *(Narrowing(stored=one.name) for one in sources if one.kind == "stored")])


def _precision(graph: Graph, inputs: list[str]) -> str:
    """The type of most float weights or, with none, of most inputs."""
    floats = [name for name in graph.inputs if "float" in graph.dtype(name)]
    sizes: Counter[str] = Counter()
    for name in [name for name in floats if name not in inputs] or floats:
        count = math.prod(size.get("as_int", 1) for size in graph.tensors[name]["sizes"])
        sizes[NARROW_TYPES.get(graph.dtype(name), "f32")] += count
    return max(sizes, key=sizes.__getitem__, default="f32")


FORMAT = Format("pt2", "PyTorch", (".pt2",), read, ("torch:cpu",))
