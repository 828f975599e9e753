"""Loading a `.pt2` as a `Program`."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass
from torch.fx import Node

from normcheck.runtimes.torch import archive
from normcheck.runtimes.torch.archive import Json
from normcheck.runtimes.torch.program import Program, Values, dtype_name
from normcheck.signature import Signature, TensorInfo

_LEAF = {"type": None, "context": None, "children_spec": []}


def load(path: str, outputs: Sequence[str], device: torch.device) -> Program:
    """The file's program on the device. `outputs` may name nodes too."""
    exported, saved = load_exported(path, device)
    graph = exported.graph
    nodes = {node.name: node for node in graph.nodes}
    returned = graph.output_node().args[0]
    assert isinstance(returned, Sequence)
    final = {output.name: returned[output.place] for output in archive.user_outputs(saved)}
    wanted = {name: final[name] if name in final else _kept(nodes[name]) for name in outputs}
    graph.output_node().args = (tuple(wanted.values()),)
    module = exported.graph_module
    module.recompile()

    held = {**exported.state_dict, **exported.constants}
    specs = dict(zip(graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True))
    given = archive.user_inputs(saved)
    # What the export made constant, such as a flag, is still an argument of the graph.
    constants = {
        node.name: held[spec.target] if spec.target else getattr(spec.arg, "value", None)
        for node, spec in specs.items()
        if node.name not in given
    }
    state = {name: value.detach() for name, value in constants.items() if isinstance(value, torch.Tensor)}
    numbers = [name for name, argument in given.items() if "as_tensor" not in argument]
    order = [node.name for node in specs]
    others = {name: value for name, value in constants.items() if name not in state}

    def forward(state: Values, inputs: Values) -> dict[str, Any]:
        values = {**others, **state, **inputs, **{name: inputs[name].item() for name in numbers}}
        return dict(zip(outputs, module(*[values[name] for name in order]), strict=True))

    return Program(
        forward,
        state,
        Signature(
            tuple(_describe(name, nodes[name]) for name in given),
            tuple(_describe(name, value) for name, value in (final | wanted).items()),
        ),
        changing=[
            node.name
            for node, spec in specs.items()
            if node.name in state and (spec.kind != InputKind.PARAMETER or _is_written(node))
        ],
        nodes=[node.name for node in graph.nodes if node.op == "call_function"],
    )


def load_exported(path: str, device: torch.device) -> tuple[ExportedProgram, Json]:
    """The file's program with flat inputs and outputs, and the JSON that it was saved as."""
    with ZipFile(path) as source, tempfile.TemporaryDirectory(dir=".") as folder:
        saved, copy = archive.read_program(source), Path(folder, "model.pt2")
        _write_portable(source, copy)
        exported = torch.export.load(copy)
    return exported if device.type == "cpu" else move_to_device_pass(exported, device), saved


def _write_portable(source: ZipFile, path: Path) -> None:
    """Copy the archive, so that it loads without the device and the Python classes that it was saved with.

    Torch would put the weights on that device, look up the classes of nested inputs and outputs, unpickle the example
    inputs, and load any compiled code.
    """
    with ZipFile(path, "w") as copy:
        for short, name in archive.members(source).items():
            if short.startswith("data/sample_inputs/"):
                copy.writestr(name, b"")
            elif short == archive.PROGRAM or short.endswith(("_weights_config.json", "_constants_config.json")):
                copy.writestr(name, json.dumps(json.loads(source.read(name), object_hook=_portable)))
            elif not short.startswith(("data/aotinductor/", "models/", "extra/")):
                with source.open(name) as reader, copy.open(name, "w", force_zip64=True) as writer:
                    shutil.copyfileobj(reader, writer, 2**22)


def _portable(part: Json) -> Json:
    if part.keys() == {"type", "index"}:
        return {"type": "cpu", "index": None}
    if "in_spec" in part and "out_spec" in part:
        arguments = _container("tuple", [_flat(part["in_spec"]), _container("dict", [])])
        specs = {"in_spec": json.dumps([1, arguments]), "out_spec": json.dumps([1, _flat(part["out_spec"])])}
        return part | specs | {"forward_arg_names": None}
    return part


def _flat(spec: str) -> Json:
    def leaves(tree: Json) -> int:
        return 1 if tree["type"] is None else sum(map(leaves, tree["children_spec"]))

    return _container("tuple", [_LEAF] * leaves(json.loads(spec)[1]))


def _container(kind: str, children: list[Any]) -> Json:
    return {"type": f"builtins.{kind}", "context": "[]" if kind == "dict" else "null", "children_spec": children}


def _kept(node: Node) -> Node:
    """A copy of an inner tensor as its node made it. A later node may write to the tensor itself."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
    copy.meta["val"] = node.meta["val"]
    return copy


def _is_written(node: Node) -> bool:
    """Whether an in-place operator, whose name ends in an underscore, writes to a value or to a view of it."""
    return any(
        getattr(user.target, "__name__", "").partition(".")[0].endswith("_")
        or (getattr(user.target, "is_view", False) and _is_written(user))
        for user in node.users
        if user.args and user.args[0] is node
    )


def _describe(name: str, source: object) -> TensorInfo:
    value = source.meta.get("val") if isinstance(source, Node) else source
    if not isinstance(value, torch.Tensor):
        return TensorInfo(name, shape=())
    return TensorInfo(name, dtype_name(value.dtype), tuple(n if isinstance(n, int) else None for n in value.shape))
