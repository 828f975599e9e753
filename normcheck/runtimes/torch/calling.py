"""The ways to call a program on flat arrays: as a target does, for the right answer, and with rounding errors."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch

from normcheck.errors import InputError
from normcheck.runtimes.torch.program import Program, Values, to_array, to_tensor
from normcheck.runtimes.torch.rounding import COPIES, PRODUCTS, Rounder
from normcheck.runtimes.torch.trial import JUMPS, Rounding
from normcheck.runtimes.torch.widening import Operators, Widening, is_view, operator_name, tensors_in, widened
from normcheck.signature import Tensors

NARROW = {"f16": torch.float16, "bf16": torch.bfloat16}


class Caller:
    """One program on one device. With `autocast`, a 16-bit precision, its products are computed in that type."""

    def __init__(self, program: Program, device: torch.device, autocast: str | None = None) -> None:
        self.program, self._device, self._autocast = program, device, autocast
        self._types = {info.name: info.dtype for info in program.signature.outputs}
        self._widened: dict[torch.dtype, Program] = {}
        # Whether the last `truth` was computed in float64, which the program itself does not ask for.
        self.was_widened = False

    def plain(self, inputs: Tensors, program: Program | None = None) -> Tensors:
        """The outputs as a target gives them. `program` is another form of the same one."""
        with torch.autocast(self._device.type, NARROW[self._autocast]) if self._autocast else nullcontext():
            return self._arrays((program or self.program)(self.tensors(inputs)))

    def truth(self, inputs: Tensors) -> Tensors:
        """The program's meaning: in float64 if it can be, or else in float32, or else in its own types."""
        own = {tensor.dtype for tensor in (*self.program.state.values(), *self.tensors(inputs).values())}
        self.was_widened = False
        for dtype in (torch.float64, torch.float32) if torch.float64 not in own or torch.float32 in own else ():
            try:
                outputs = (mode := _Counting(dtype)).call(self._wide(dtype), self.tensors(inputs))
            except (InputError, MemoryError):
                raise
            except Exception:  # a kernel lacks the type. Any other fault comes again below
                continue
            self.was_widened = mode.has_computed and dtype == torch.float64
            return self._arrays(outputs)
        return self.plain(inputs)

    def rounded(self, inputs: Tensors, rounding: Rounding) -> Tensors:
        """The outputs of one trial. They stay float32, so that a floor can be finer than their type's steps."""
        outputs = (mode := Rounder(rounding)).call(self._wide(torch.float32), self.tensors(inputs))
        jumps = np.array([mode.may_jump(value) for value in outputs.values()], bool)
        return {name: to_array(value, None) for name, value in outputs.items()} | {JUMPS: jumps}

    def precision_on(self, inputs: Tensors, program: Program | None) -> str:
        """The precision that the products are seen to have in one more call, or else the other arithmetic."""
        with _Watching() as seen:
            self.plain(inputs, program)
        types = seen.products or seen.others
        narrow = (name for name, dtype in reversed(NARROW.items()) if dtype in types)
        return next(narrow, None) or _float32_precision(self._device)

    def tensors(self, inputs: Tensors) -> Values:
        infos = (info for info in self.program.signature.inputs if info.name in inputs)
        return {info.name: to_tensor(inputs[info.name], info.dtype, self._device) for info in infos}

    def _arrays(self, outputs: Mapping[str, Any]) -> Tensors:
        return {name: to_array(value, self._types.get(name)) for name, value in outputs.items()}

    def _wide(self, dtype: torch.dtype) -> Program:
        if dtype not in self._widened:
            self._widened[dtype] = widened(self.program, dtype)
        return self._widened[dtype]


class _Counting(Widening):
    """Notes whether widening made any difference. A program on integers and constants stays as it is."""

    has_computed = False

    def apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.has_computed |= any(tensor.dtype == self.dtype for tensor in tensors_in(args))
        return func(*args, **kwargs)


class _Watching(Operators):
    """Collects the types of what a program computes."""

    def __init__(self) -> None:
        super().__init__()
        self.products: set[torch.dtype] = set()
        self.others: set[torch.dtype] = set()

    def compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, result = operator_name(func).removesuffix("_"), func(*args, **kwargs)
        is_product = name in PRODUCTS or any(word in name for word in ("convolution", "attention", "rnn"))
        if not (is_view(func) or name in COPIES - {"relu"}):
            with suppress(StopIteration):
                (self.products if is_product else self.others).add(next(tensors_in(result)).dtype)
        return result


def _float32_precision(device: torch.device) -> str:
    """What float32 products keep on this device, as it is set now. TF32 loses 2**-12 beside 1, and bfloat16 2**-9."""
    if device.type == "cuda" and torch.backends.cudnn.allow_tf32 and torch.cuda.get_device_capability(device)[0] >= 8:
        return "tf32"
    identity = torch.eye(256, device=device)
    for precision, step in (("f32", 2**-12), ("tf32", 2**-9)):
        if float(((identity * (1 + step)) @ identity)[0, 0]) == 1 + step:
            return precision
    return "bf16"
