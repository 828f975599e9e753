"""Calling the user's own module, or function, and leaving it as it was found."""

import inspect
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from normcheck.errors import InputError
from normcheck.runtimes.torch.calls import Call, Place, Slot, is_tensor, mapped, named_outputs
from normcheck.runtimes.torch.program import Program, Values, dtype_name, to_tensor
from normcheck.signature import Signature, Tensors

_CPU = torch.device("cpu")
# A call changes the module, and the process's random numbers, until it returns.
_ONE_AT_A_TIME = threading.Lock()


class LiveModule:
    """A module, or a function that calls some. Whoever knows the model under test sets `calls` and what follows it."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward
        # Every module that it is known to call, by its path.
        self.modules = _modules_of(forward)
        # Their parameters, buffers and other tensors.
        self.weights = dict(_weights_of(self.modules))
        # Read now, since a mode that is on during a call could change what is read.
        self._data = {name: tensor.data for name, tensor in self.weights.items()}
        self.calls: Sequence[Call] = ()
        self.signature = Signature((), ())
        # The outputs that have no key or field as their name, and those that depend on random numbers.
        self.invented_names: frozenset[str] = frozenset()
        self.random: frozenset[str] = frozenset()
        # Until a call has shown which parameters it writes to, each gets a copy of all of them.
        self._written: set[str] | None = None
        self._copies: Values | None = None

    @property
    def float_type(self) -> str | None:
        floats = (tensor.dtype for tensor in self.weights.values() if tensor.is_floating_point())
        return next(map(dtype_name, floats), None)

    def parameters(self) -> inspect.Signature:
        """What `forward` takes. Where that cannot be told, it is taken to take anything."""
        forward = getattr(self.forward, "forward", self.forward)
        if schema := getattr(forward, "schema", None):  # TorchScript
            kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
            return inspect.Signature(
                [
                    inspect.Parameter(one.name, kind, default=one.default_value if one.has_default_value() else empty)
                    for one in schema.arguments
                    if one.name != "self"
                ]
            )
        with suppress(TypeError, ValueError):
            found = inspect.signature(forward)
            wrapped = list(self.forward.children()) if isinstance(self.forward, torch.nn.Module) else []
            # A wrapper such as torch.compile's or DataParallel takes what its only child takes.
            if len(wrapped) == 1 and type(self.forward).__module__.startswith("torch.") and _takes_anything(found):
                return LiveModule(wrapped[0]).parameters()
            return found
        return inspect.signature(lambda *args, **kwargs: None)

    def program(self, outputs: Sequence[str]) -> Program:
        def forward(state: Values, inputs: Values) -> dict[str, Any]:
            found = list(named_outputs(self(inputs, state))[0].values())
            names = [info.name for info in self.signature.outputs]
            if len(found) != len(names):
                raise ValueError(f"it returned {len(found)} tensors here, and {len(names)} at first")
            return {name: found[names.index(name)] for name in outputs}

        return Program(forward, self._own_weights(), self.signature)

    def tensors(self, inputs: Tensors, call: Call | None = None) -> Values:
        """Arrays as the tensors that the module takes."""
        slots = (call or self.calls[0]).slots
        typed = {name: to_tensor(array, slots[name].dtype, _CPU) for name, array in inputs.items() if name in slots}
        return {name: tensor.to(getattr(torch, slots[name].dtype or "", None)) for name, tensor in typed.items()}

    def __call__(
        self,
        inputs: Values,
        state: Values | None = None,
        *,
        call: Call | None = None,
        around: Callable[[Values], AbstractContextManager[object]] = lambda inputs: nullcontext(),
        seed: int | None = None,
    ) -> Any:
        """Call it in eval mode on flat inputs, with `state` for its weights, and give what it returns.

        `around` gets the tensors that are passed, and its block holds nothing but the call itself.
        """
        call, state = call or self._call_for(inputs), self._own_weights() if state is None else state
        home, slots = next((tensor.device for tensor in self.weights.values()), _CPU), call.slots
        fed = {**inputs, **self.tensors(call.held, call)}
        fed = {name: tensor.to(slots[name].device or home) for name, tensor in fed.items() if name in slots}

        def filled(place: Place, leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            return fed[leaf.name].item() if leaf.is_number else fed[leaf.name]

        args, kwargs = mapped((call.args, call.kwargs), filled)
        with _ONE_AT_A_TIME, torch.no_grad(), self._borrowed(state, seed), _Plainly(), around(fed):
            return self.forward(*args, **kwargs)

    def _call_for(self, inputs: Values) -> Call:
        """The user's sets may differ in more than their tensors. All other inputs are variants of the first."""

        def is_given(call: Call) -> bool:
            pairs = ((x, inputs[name].double().numpy(force=True)) for name, x in call.given.items())
            return all(np.array_equal(given, fed, equal_nan=True) for given, fed in pairs)

        return next(filter(is_given, self.calls), self.calls[0]) if len(self.calls) > 1 else self.calls[0]

    def _own_weights(self) -> Values:
        """A copy of the weights, so that no call ever writes to the user's."""
        if self._copies is None:
            self._copies = {name: data.clone() for name, data in self._data.items()}
        return self._copies

    @contextmanager
    def _borrowed(self, state: Values, seed: int | None) -> Iterator[None]:
        """Put the modules in eval mode with these weights, and afterwards undo that and all that the block did."""
        with ExitStack() as stack:
            stack.enter_context(_same_noise({tensor.device for tensor in self.weights.values()}, seed))
            if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it is slow
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self.modules.values():
                _restore_later(module, stack)
            lent = {}
            for name, tensor in self.weights.items():
                is_constant = isinstance(tensor, torch.nn.Parameter) and self._written is not None
                lent[name] = state[name] if is_constant and name not in (self._written or ()) else state[name].clone()
                if tensor.is_inference():  # it can only take data of its own kind
                    with torch.inference_mode():
                        lent[name] = state[name].clone()
                # The tensor object stays, since hooks, closures and tied layers may hold it too.
                stack.callback(setattr, tensor, "data", self._data[name])
                tensor.data = lent[name]
            _to_eval(self.modules)
            yield
            if self._written is None:
                self._written = {name for name, tensor in lent.items() if not torch.equal(tensor, state[name])}


class _Plainly(TorchFunctionMode):  # type: ignore[misc]
    """Changes no operator. But while any mode is on, torch's transformer layers leave out their fused shortcut.

    Exporters leave it out too. It gives zeros for padding, where an export gives numbers.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _takes_anything(signature: inspect.Signature) -> bool:
    return all(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in signature.parameters.values())


def _modules_of(forward: object) -> dict[str, torch.nn.Module]:
    found: dict[str, torch.nn.Module] = {}
    seen: dict[int, object] = {}

    def visit(value: object, path: str, depth: int) -> None:
        if id(value) in seen:
            return
        if isinstance(value, torch.nn.Module):
            seen[id(value)] = found[path] = value
            # Also those in a plain list, which `eval` does not reach.
            inner, depth = {**dict(value.named_children()), **vars(value)}, 0
        elif isinstance(value, Mapping | list | tuple):
            seen[id(value)] = value
            inner = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
        elif depth and not (inspect.ismodule(value) or inspect.isclass(value) or is_tensor(value)):
            inner, depth = _held_by(value), depth - 1
        else:
            return
        for key, item in inner.items():
            visit(item, f"{path}.{key}" if path else str(key), depth)

    visit(forward, "", 3)
    return found


def _held_by(value: Any) -> dict[Any, object]:
    """Where a function, or another object, may have the modules that it calls."""
    if inspect.ismethod(value):
        return {"": value.__self__}
    if isinstance(value, partial):
        return {"": value.func, **dict(enumerate(value.args)), **value.keywords}
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable of its closure is not set yet
            variables = inspect.getclosurevars(value)
            return {**variables.nonlocals, **variables.globals, **dict(enumerate(value.__defaults__ or ()))}
    return dict(getattr(value, "__dict__", {}))


def _weights_of(modules: Mapping[str, torch.nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
    seen = set()
    for path, module in modules.items():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items())
        for key, tensor in own:
            if not isinstance(tensor, torch.Tensor) or id(tensor) in seen:
                continue
            seen.add(id(tensor))
            name = f"{path}.{key}" if path else key
            if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise InputError(f"reference_model has no values for {name!r} yet. Load its weights, or call it once.")
            # Quantised, sparse and subclassed tensors cannot take other data.
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            if is_plain and not tensor.is_quantized:
                yield name, tensor


def _to_eval(modules: Mapping[str, torch.nn.Module]) -> None:
    """Call `eval` on the outermost modules only, since they may override it."""
    inner = {id(child) for module in modules.values() for child in module.children()}
    for module in modules.values():
        if id(module) not in inner:
            with suppress(NotImplementedError):  # the module of an exported program has its mode built in
                module.eval()


def _restore_later(module: torch.nn.Module, stack: ExitStack) -> None:
    """Have the stack undo changes to a module's attributes, and to the lists and dicts among them."""

    def refill(container: Any, items: Any) -> None:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(items)

    if hasattr(module, "training"):  # TorchScript keeps it elsewhere than among the attributes
        stack.callback(setattr, module, "training", module.training)
    for value in (vars(module), *vars(module).values()):
        if isinstance(value, dict | list | set) and type(value).__module__ in ("builtins", "collections"):
            stack.callback(refill, value, value.copy())


@contextmanager
def _same_noise(devices: set[torch.device], seed: int | None) -> Iterator[None]:
    """Put the generators of torch, numpy and Python back afterwards. So every call also draws the same numbers."""
    states = random.getstate(), np.random.get_state()
    gpus = [device for device in devices if device.type == "cuda"]
    try:
        with torch.random.fork_rng(gpus):
            if seed is not None:
                for generator in (torch.default_generator, *(torch.cuda.default_generators[one.index] for one in gpus)):
                    generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
