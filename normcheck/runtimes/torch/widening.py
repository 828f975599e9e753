"""Running any PyTorch code, exported or eager, in a wider float type than it asks for."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # the address that PyTorch's manual gives

from normcheck.runtimes.torch.program import Program, Values

# These make a blank tensor, which the program then fills with its results.
_BLANKS = {"empty", "empty_strided", "new_empty", "new_zeros", "zeros"}
# These return views, although their schemas do not say so.
_HIDDEN_VIEWS = {"_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
# These refuse mixed float types before they reach any basic operator.
_CHECKS_TYPES = re.compile(r"^(conv|gru|lstm|rnn|grid_sample|einsum|tensordot|cdist)|attention|linear$|_norm$")
_FLOAT32 = torch.finfo(torch.float32)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def widened(program: Program, dtype: torch.dtype) -> Program:
    """The program with its weights in at least that type. A lone number is a constant, and gets at least float32."""
    return program.converted(lambda x: at_least(x, dtype if x.numel() > 1 else torch.float32))


def at_least(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, dtype)) if tensor.dtype in _FLOATS else tensor


def operator_name(func: Any) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return str(getattr(func, "__name__", "")).partition(".")[0]


def is_view(func: Any) -> bool:
    return bool(getattr(func, "is_view", False)) or operator_name(func) in _HIDDEN_VIEWS


def written_by(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.Tensor | None:
    """The tensor that an in-place operator changes."""
    name = operator_name(func)
    in_place = name.endswith("_") and (not name.endswith("__") or name.startswith("__i"))
    found = args[0] if in_place and args else kwargs.get("out")
    return found if isinstance(found, torch.Tensor) else None


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def with_floats(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """An operator's arguments with each float tensor changed."""
    if isinstance(value, torch.Tensor):
        return change(value) if value.dtype in _FLOATS else value
    if isinstance(value, dict):
        return {key: with_floats(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(with_floats(item, change) for item in value)
    return value


class Operators(TorchDispatchMode):  # type: ignore[misc]
    """A mode that sees each of torch's basic operators, also those in the bodies of `torch.cond` and of loops."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if hasattr(func, "overloadpacket"):
            return self.compute(func, args, kwargs or {})
        return func(*(self._within(one) if callable(one) else one for one in args), **kwargs or {})

    def compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _within(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            with self:
                return body(*args)

        return call


class Widening(Operators):
    """Keeps whatever comes from wide inputs and weights wide, although the program casts it or mixes it with others.

    What comes from sizes and constants alone stays float32. An exporter folds it in that type, and float64 may round
    it to another index, as in a table of relative positions.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def call(self, program: Program, inputs: Values) -> Mapping[str, Any]:
        """Run a program that `widened` gave."""
        inputs = {name: at_least(tensor, self.dtype) for name, tensor in inputs.items()}
        with self.watching(inputs), _AsFloat32(), self:
            return program(inputs)

    @contextmanager
    def watching(self, inputs: Values) -> Iterator[None]:
        yield

    def compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, written = operator_name(func), written_by(func, args, kwargs)
        if func is torch.ops.aten.view.dtype and args[0].dtype in _FLOATS and self.dtype == torch.float64:
            raise TypeError("it reads the bits of a float")
        if is_view(func):
            return func(*args, **kwargs)
        types = [tensor.dtype for tensor in tensors_in((args, kwargs)) if tensor.dtype in _FLOATS]
        widest = torch.float64 if torch.float64 in types else torch.float32
        if kwargs.get("dtype") in _FLOATS[:3] or (name in ("empty", "zeros") and not kwargs.get("dtype")):
            kwargs = kwargs | {"dtype": self.dtype if name in _BLANKS else widest}
        if name.startswith("nan_to_num"):  # its defaults are the ends of the tensor's type
            given = [*args[1:], None, None, None]
            ends = (given[1], _FLOAT32.max), (given[2], _FLOAT32.min)
            args = (args[0], given[0], *(default if own is None else own for own, default in ends))
        common = written.dtype if written is not None and written.dtype in _FLOATS else widest
        args, kwargs = with_floats((args, kwargs), lambda tensor: tensor.to(common))
        return self.apply(func, args, kwargs)

    def apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an operator that is no view, on arguments of one float type."""
        return func(*args, **kwargs)


class _AsFloat32(TorchFunctionMode):  # type: ignore[misc]
    """Hides float64 from code that checks its tensors' types, or takes an epsilon or a mask's value from them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator_name(func) == "rms_norm" and [*args[3:], kwargs.get("eps")][0] is None:
            args, kwargs = args[:3], kwargs | {"eps": _FLOAT32.eps}
        read = tensors_in((args, kwargs)) if _CHECKS_TYPES.search(operator_name(func)) else ()
        if any(tensor.dtype == torch.float64 for tensor in read):
            args, kwargs = with_floats((args, kwargs), lambda tensor: tensor.double())
        result = func(*args, **kwargs)
        return torch.float32 if result is torch.float64 else result
