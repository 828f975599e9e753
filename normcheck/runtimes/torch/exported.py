"""Loading a `.pt2` as a `Program`."""

import json
import logging
import operator
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any
from zipfile import ZipFile

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule, Interpreter, Node

from normcheck.runtimes.layers import Layer
from normcheck.runtimes.torch import archive
from normcheck.runtimes.torch.archive import Json
from normcheck.runtimes.torch.conditions import ConditionFollower
from normcheck.runtimes.torch.contract import Contract
from normcheck.runtimes.torch.program import Program, Values, dtype_name
from normcheck.runtimes.torch.recording import GraphRecorder, Recorder
from normcheck.runtimes.torch.route import Route
from normcheck.runtimes.torch.widening import at_least, is_view, operator_name, widened
from normcheck.signature import Signature, TensorInfo, Tensors

_LEAF: Json = {"type": None, "context": None, "children_spec": []}


class Exported:
    """A file's graph on a device, cut to the tensors that are asked for. `outputs` may name nodes too.

    With `widen`, its 16-bit floats become float32 between its inputs and its outputs.
    """

    def __init__(self, path: str, outputs: Sequence[str], device: torch.device, *, widen: bool = False) -> None:
        exported, saved = load_exported(path, device)
        self._module, graph = exported.graph_module, exported.graph
        self._device, self._outputs, self._widen, self._contract = device, outputs, widen, Contract(saved)
        nodes = {node.name: node for node in graph.nodes}
        returned = graph.output_node().args[0]
        final = {output.name: returned[output.place] for output in archive.user_outputs(saved)}
        wanted = {name: final[name] if name in final else _kept(nodes[name]) for name in outputs}
        graph.output_node().args = (tuple(wanted.values()),)
        self._nodes = [name for name, node in nodes.items() if node.op == "call_function"] or ["output"]
        for module in self._module.modules():
            _free_types(module, widen=widen)

        held = {**exported.state_dict, **exported.constants}
        specs = dict(zip(graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True))
        given = archive.user_inputs(saved)
        self._order = [node.name for node in specs]
        self._numbers = [name for name, argument in given.items() if "as_tensor" not in argument]
        # What the export made constant, such as a flag, is still an argument of the graph.
        self._constants = {
            node.name: held[spec.target] if spec.target else getattr(spec.arg, "value", None)
            for node, spec in specs.items()
            if node.name not in given
        }
        self._changing = [
            node.name
            for node, spec in specs.items()
            if isinstance(self._constants.get(node.name), torch.Tensor) and _may_change(node, spec.kind)
        ]
        self._signature = Signature(
            tuple(_describe(name, nodes[name]) for name in given),
            tuple(_describe(name, value) for name, value in (final | wanted).items()),
        )

    def program(self, graph: Callable[..., Any] | None = None) -> Program:
        """The program, with `graph` in the place of its own."""
        state = {name: value for name, value in self._constants.items() if isinstance(value, torch.Tensor)}
        run = self._module if graph is None else graph

        def forward(state: Values, inputs: Values) -> dict[str, Any]:
            self._contract.check({name: tensor.shape for name, tensor in inputs.items()})
            if self._widen:
                inputs = {name: at_least(tensor, torch.float32) for name, tensor in inputs.items()}
            values = {**self._constants, **state, **inputs, **{name: inputs[name].item() for name in self._numbers}}
            return dict(zip(self._outputs, run(*[values[name] for name in self._order]), strict=True))

        program = Program(forward, state, self._signature, self._changing, self._nodes)
        return widened(program, torch.float32) if self._widen else program

    def compiled(self) -> Program:
        """The program under Inductor. It compiles in its first call, for every size that the export left free.

        Without `fullgraph`, whatever did not compile would run uncompiled and in silence.
        """
        is_dynamic = any(None in (info.shape or ()) for info in self._signature.inputs)
        program = self.program(torch.compile(self._module, fullgraph=True, dynamic=is_dynamic))
        # Only the sizes of parameters stay fixed under `dynamic`.
        return program.converted(lambda tensor: torch.nn.Parameter(tensor, requires_grad=False))

    def following(self, route: Route) -> Program:
        """The program, writing the sides that it takes into `route`."""
        return self.program(ConditionFollower(self._module, route, [info.name for info in self._signature.inputs]).run)

    def recording(self, keep: Callable[[Layer, Tensors], None]) -> Program:
        """The program, giving each of its layers to `keep` as it runs."""
        inputs = [info.name for info in self._signature.inputs]
        return self.program(GraphRecorder(self._module, Recorder(keep), inputs).run)

    def profile(self, call: Callable[[Program], object], calls: int) -> list[tuple[str, str, float]]:
        """Each node's name, operator and median ms, when `call` has run a form of the program that often."""
        timer = _Timer(self._module, self._device)
        program = self.program(timer.run)
        for _ in range(calls):
            call(program)
        return [(node.name, operator_name(node.target), median(ms)) for node, ms in timer.times.items()]


class _Timer(Interpreter):  # type: ignore[misc]
    """Runs a graph node by node, and keeps how long each took."""

    def __init__(self, module: GraphModule, device: torch.device) -> None:
        super().__init__(module)
        self._device = device
        self.times: dict[Node, list[float]] = {}

    def run_node(self, node: Node) -> Any:
        before = perf_counter()
        result = super().run_node(node)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        if node.op == "call_function":
            self.times.setdefault(node, []).append((perf_counter() - before) * 1000)
        return result


@cache
def preload() -> None:
    """Import what torch imports only when it first meets a program. That takes longer than `import torch`."""
    torch.export.export(torch.nn.Identity(), (torch.zeros(1),))
    import_module("torch.export.pt2_archive")


def load_exported(path: str, device: torch.device) -> tuple[ExportedProgram, Json]:
    """The file's program with flat inputs and outputs, and the JSON that it was saved as."""
    with ZipFile(path) as source, tempfile.TemporaryDirectory(dir=".") as folder:
        saved, copy = archive.read_program(source), Path(folder, "model.pt2")
        _write_portable(source, copy)
        # Torch only logs why it cannot read a program, and then raises an error that says nothing.
        logger, log = logging.getLogger("torch.export"), BufferingHandler(capacity=100)
        logger.addHandler(log)
        try:
            exported = torch.export.load(copy)
        except Exception as error:
            cause = next((record.exc_info[1] for record in log.buffer if record.exc_info), None) or error
            while cause.__cause__:
                cause = cause.__cause__
            versions = f"torch {torch.__version__} cannot read this program of torch {saved.get('torch_version')}"
            raise RuntimeError(f"{versions}: {cause}") from None
        finally:
            logger.removeHandler(log)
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


def _free_types(module: GraphModule, *, widen: bool) -> None:
    """Drop a graph's assertions of its tensors' types, and with `widen` make the 16-bit types that it names float32."""

    def widened_type(argument: object) -> object:
        return torch.float32 if argument is torch.float16 or argument is torch.bfloat16 else argument

    for node in list(module.graph.nodes):
        name = operator_name(node.target)
        if name == "_assert_tensor_metadata":
            module.graph.erase_node(node)
        elif widen and name == "wrap_with_autocast":
            node.update_arg(2, False)  # its `enabled`
        elif widen and node.target is not torch.ops.aten.view.dtype:
            node.args = tuple(map(widened_type, node.args))
            node.kwargs = {key: widened_type(value) for key, value in node.kwargs.items()}
    module.recompile()


def _may_change(node: Node, kind: InputKind) -> bool:
    """Whether a call may write to a part of the state, or to a view of it."""

    def writes(user: Node) -> bool:
        if user.args[:1] == (node,) and (is_view(user.target) or user.target is operator.getitem):
            return _may_change(user, kind)
        if user.args[:1] == (node,) and operator_name(user.target).endswith("_"):
            return True
        # These may write to any argument: a norm to its statistics, and a subgraph or another library's operator.
        is_known = getattr(user.target, "namespace", None) == "aten"
        is_norm = operator_name(user.target).endswith(("batch_norm", "batch_norm_legit", "instance_norm"))
        trains = is_norm and any(argument is True for argument in user.args[5:6])
        return kind != InputKind.PARAMETER and user.op == "call_function" and (trains or not is_known)

    return any(map(writes, node.users))


def _describe(name: str, source: object) -> TensorInfo:
    value = source.meta.get("val") if isinstance(source, Node) else source
    if not isinstance(value, torch.Tensor):
        return TensorInfo(name, shape=())
    return TensorInfo(name, dtype_name(value.dtype), tuple(n if isinstance(n, int) else None for n in value.shape))
