"""Recording one call for a diagnosis: each layer that depends on the inputs, with its module, line and outputs."""

import inspect
import linecache
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.overrides import TorchFunctionMode, redispatch_function

from normcheck.runtimes.layers import Layer, source_in_trace, source_line
from normcheck.runtimes.torch.eager import LiveModule
from normcheck.runtimes.torch.program import Values, to_array
from normcheck.runtimes.torch.widening import Operators, operator_name, tensors_in
from normcheck.signature import Tensors

# These give Python a tensor's value, on which it may then branch.
_READ_VALUES = {"__bool__", "__float__", "__int__", "allclose", "equal", "is_nonzero", "item", "tolist"}
# These take only a tensor's shape and type.
_LIKE = ("_like", "new_empty", "new_full", "new_ones", "new_zeros")


class Recorder:
    """Follows tensors from the inputs on, and gives each layer that reads one to `keep`."""

    def __init__(self, keep: Callable[[Layer, Tensors], None]) -> None:
        self._keep = keep
        self._names: dict[int, tuple[ref[torch.Tensor], str]] = {}
        # The last tensor that was written in place into each piece of memory. It changes all views of that.
        self._written: dict[int, tuple[ref[torch.UntypedStorage], str]] = {}

    def follow(self, inputs: Values) -> None:
        for name, tensor in inputs.items():
            self._names[id(tensor)] = ref(tensor), name

    def add(
        self, name: str, operator: str, arguments: Any, result: Any, module: str | None, source: str | None
    ) -> None:
        given = list(tensors_in(arguments))
        reads = tuple(dict.fromkeys(found for tensor in given for found in self._known_as(tensor)))
        made = [*tensors_in([given[:1] if operator == "__setitem__" else result])]
        if not reads or operator.endswith(_LIKE) or not (made or operator in _READ_VALUES):
            return
        outputs = {f"{name}:{number}" if number else name: tensor for number, tensor in enumerate(made)}
        self.follow(outputs)
        if given and made and made[0] is given[0] and (memory := _memory(made[0])):
            self._written[memory] = ref(made[0].untyped_storage()), name
        plain = {key: x for key, x in outputs.items() if _memory(x) and not (x.is_complex() or x.is_quantized)}
        layer = Layer(name, operator.strip("_"), reads, tuple(outputs), module, source)
        self._keep(layer, {key: to_array(tensor, None) for key, tensor in plain.items()})

    def _known_as(self, tensor: torch.Tensor) -> Iterator[str]:
        if (known := self._names.get(id(tensor))) and known[0]() is tensor:
            yield known[1]
        # Memory that has been freed may be another tensor's now.
        if (written := self._written.get(_memory(tensor))) and written[0]() is not None:
            yield written[1]


class GraphRecorder(Interpreter):  # type: ignore[misc]
    """Runs an exported graph node by node. Its nodes name their module and line."""

    def __init__(self, module: GraphModule, recorder: Recorder, inputs: Collection[str]) -> None:
        super().__init__(module)
        self._recorder, self._inputs = recorder, inputs

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        if node.op == "placeholder" and node.name in self._inputs and isinstance(result, torch.Tensor):
            self._recorder.follow({node.name: result})
        elif node.op == "call_function" and (operator := operator_name(node.target)) != "getitem":
            modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            origin = next(reversed(modules), None), source_of(node)
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            if operator == "cond":
                self._recorder.add(f"{node.name}:condition", "__bool__", args[:1], None, *origin)
                args = args[1:]
            # Elsewhere the graph reads values only to compute sizes and to assert.
            if operator not in _READ_VALUES:
                self._recorder.add(node.name, operator, (args, kwargs), result, *origin)
        return result


class EagerRecorder(TorchFunctionMode):  # type: ignore[misc]
    """Records a live module. The call stack says which module and line run each function."""

    def __init__(self, recorder: Recorder, modules: Mapping[str, torch.nn.Module], inputs: Values) -> None:
        super().__init__()
        self._recorder, self._paths = recorder, {id(module): path for path, module in modules.items()}
        self._calls, self._is_inside = Counter(inputs.keys()), False
        # The stack does not show which of their own modules these run.
        self._scripted = {path for path, module in modules.items() if isinstance(module, torch.jit.ScriptModule)}
        recorder.follow(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_inside:
            return func(*args, **(kwargs or {}))
        if func is torch.nn.functional.multi_head_attention_forward:
            # Exporters split this into dozens of nodes, which need counterparts.
            with self:
                return redispatch_function(func, types, args, kwargs)
        self._is_inside = True
        try:
            result = func(*args, **(kwargs or {}))
            self._add(func, args, kwargs, result)
        finally:
            self._is_inside = False
        return result

    def _add(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        operator = operator_name(func)
        # A property such as `T` or `data` comes as its getter.
        operator = getattr(getattr(func, "__self__", None), "__name__", operator) if operator == "__get__" else operator
        if operator in (*_READ_VALUES, "__setitem__") or next(tensors_in([result]), None) is not None:
            frames = list(_users_frames(inspect.currentframe()))
            owners = (self._paths.get(id(frame.f_locals.get("self"))) for frame in frames)
            places = ((frame.f_code.co_filename, frame.f_lineno) for frame in reversed(frames))
            source = source_line((file, line, linecache.getline(file, line)) for file, line in places)
            word = operator.strip("_")
            name = f"{word}_{self._calls[word]}" if self._calls[word] else word
            self._calls[word] += 1
            module = next((path for path in owners if path is not None), None)
            module = None if module in self._scripted else module
            self._recorder.add(name, operator, (args, kwargs), result, module, source)


class _Unseen(Operators):
    """TorchScript and extensions call operators from C++, where no function mode sees them."""

    def __init__(self, recorder: EagerRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    def compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._recorder.__torch_function__(func, (), args, kwargs)


@contextmanager
def recording_eagerly(recorder: Recorder, modules: Mapping[str, torch.nn.Module], inputs: Values) -> Iterator[None]:
    """Record the call of a live module that the block makes."""
    eager = EagerRecorder(recorder, modules, inputs)
    with _Unseen(eager), eager:
        yield


def source_of(node: Node) -> str | None:
    return source_in_trace(node.meta.get("stack_trace") or "")


def _users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames from the call of the module on, innermost first, without this package's."""
    while frame and frame.f_code is not LiveModule.__call__.__code__:
        if not str(frame.f_globals.get("__name__")).startswith("normcheck.runtimes."):
            yield frame
        frame = frame.f_back


def _memory(tensor: torch.Tensor) -> int:
    """The address of a plain tensor's memory. Other tensors, and empty ones, have 0."""
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout == torch.strided and not tensor.is_nested else 0
