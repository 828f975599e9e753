"""PyTorch's exported programs, as `torch.export.save` writes them. Only the archive's JSON is read."""

import re
from pathlib import Path
from zipfile import ZipFile

from normcheck.formats.base import Format, ModelInfo
from normcheck.runtimes.torch import archive
from normcheck.runtimes.torch.archive import Json
from normcheck.signature import Dimension, Signature, TensorInfo


def read(path: Path, config: Path | None) -> ModelInfo:
    with ZipFile(path) as file:
        program = archive.read_program(file)
    graph = program["graph_module"]["graph"]
    inputs = tuple(_describe(name, argument, graph) for name, argument in archive.user_inputs(program).items())
    outputs = tuple(_describe(output.name, output.argument, graph) for output in archive.user_outputs(program))
    fed = {archive.value_name(argument) for argument in graph["inputs"]}
    inner = (name for name in graph["tensor_values"] if name not in fed)
    return ModelInfo(
        Signature(inputs, outputs),
        inner={name: _describe(name, {"as_tensor": {"name": name}}, graph) for name in inner},
    )


def _describe(name: str, argument: Json, graph: Json) -> TensorInfo:
    if "as_tensor" not in argument:
        return TensorInfo(name, archive.NUMBERS[next(iter(argument))], ())
    meta = graph["tensor_values"][argument["as_tensor"]["name"]]
    return TensorInfo(name, archive.DTYPES.get(meta["dtype"]), tuple(map(_dimension, meta["sizes"])))


def _dimension(size: Json) -> Dimension:
    if "as_int" in size:
        return int(size["as_int"])
    symbol = re.fullmatch(r"Symbol\('(\w+)'[^()]*\)", size["as_expr"]["expr_str"])
    return symbol[1] if symbol else None


FORMAT = Format("pt2", "PyTorch", (".pt2",), read, ("torch:cpu",))
