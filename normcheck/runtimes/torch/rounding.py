"""Running any PyTorch code in float32 with the errors that a correct device, or a faithful conversion, may make.

It is the simulation of `formats/onnx/rounding.py`, for code that is seen one operator at a time.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from normcheck.runtimes.torch.program import Values
from normcheck.runtimes.torch.trial import Rounding
from normcheck.runtimes.torch.widening import Widening, operator_name, tensors_in, with_floats, written_by

# Infinities and mask values would overflow, so they are seen clipped, and pass unchanged.
_LARGEST = 1e20
# With fewer input channels, the transforms of Winograd's algorithm cost more than they save.
_WIDE = 8
# These read only a tensor's shape and type.
_SHAPE_ONLY = {
    "empty_like", "full_like", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros", "ones_like",
    "zeros_like",
}  # fmt: skip
# These give values that they were given, so they round nothing.
COPIES = {
    "_to_copy", "_unsafe_index", "abs", "adaptive_max_pool2d", "amax", "amin", "cat", "clone", "constant_pad_nd",
    "copy", "embedding", "fill", "flip", "gather", "im2col", "index", "index_put", "index_select", "lift_fresh_copy",
    "masked_fill", "masked_select", "max", "max_pool2d_with_indices", "max_pool3d_with_indices", "maximum", "min",
    "minimum", "neg", "pixel_shuffle", "pixel_unshuffle", "reflection_pad1d", "reflection_pad2d", "relu", "repeat",
    "replication_pad1d", "replication_pad2d", "roll", "scatter", "select_scatter", "slice_scatter", "sort", "squeeze",
    "stack", "t", "topk", "transpose", "tril", "triu", "unsqueeze", "upsample_nearest1d", "upsample_nearest2d",
    "upsample_nearest3d", "where", "zero", *_SHAPE_ONLY,
}  # fmt: skip
# Steps, although they stay among floats. Every other step leaves them, which shows in the types.
_STEPS = {
    "ceil", "fake_quantize_per_channel_affine_cachemask", "fake_quantize_per_tensor_affine_cachemask", "floor",
    "floor_divide", "fmod", "frac", "grid_sampler_2d", "grid_sampler_3d", "hardshrink", "remainder", "round", "sgn",
    "sign", "threshold", "trunc",
}  # fmt: skip
# Their integer results matter only to gradients, or to a later operator that takes them as indices.
_POOLS = {"adaptive_max_pool2d", "max_pool2d_with_indices", "max_pool3d_with_indices", "mkldnn_rnn_layer"}
# Their kernels are accurate next to 1, not next to their result, which near zero is far smaller.
_ABSOLUTE = {"celu", "elu", "erf", "expm1", "gelu", "log1p", "log_sigmoid_forward", "mish", "sigmoid", "softplus"}
# Products, each with the argument whose last axis is summed over.
PRODUCTS = {
    "addbmm": 1,
    "addmm": 1,
    "addmv": 1,
    "baddbmm": 1,
    "bmm": 0,
    "dot": 0,
    "mkldnn_rnn_layer": 2,
    "mm": 0,
    "mv": 0,
}
_REDUCTIONS = {
    "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "avg_pool2d", "avg_pool3d", "linalg_vector_norm", "logsumexp",
    "mean", "norm", "std", "std_mean", "sum", "var", "var_mean",
}  # fmt: skip
# A conversion stores their plain numbers as it does weights.
_WITH_NUMBERS = {"add", "div", "mul", "rsub", "sub"}


@dataclass(frozen=True)
class _Data:
    """What is known of memory whose values depend on the inputs."""

    # An input is rounded only as it is used, so that the program still has it as it came.
    is_rounded: bool = True
    jumps: bool = False


class Rounder(Widening):
    """Puts an error on each float that a program takes or computes.

    A constant, which is whatever does not depend on the inputs' values, may go on to decide a size or an index. So it
    stays exact, and has a rounded twin that takes its place where it meets data. Both data and twins are known by
    their memory, which views share.
    """

    def __init__(self, rounding: Rounding) -> None:
        super().__init__(torch.float32)
        self._how = rounding
        self._data: WeakKeyDictionary[torch.UntypedStorage, _Data] = WeakKeyDictionary()
        self._twins: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        # Python has read something that can jump, and may have branched on it.
        self._has_branched = False

    @contextmanager
    def watching(self, inputs: Values) -> Iterator[None]:
        self._data.update({tensor.untyped_storage(): _Data(is_rounded=False) for tensor in inputs.values()})
        # Fused attention would hide its scores and its two sums, which a conversion computes one by one.
        with sdpa_kernel(SDPBackend.MATH):
            yield

    def may_jump(self, output: object) -> bool:
        """Whether a tiny change on the way to an output can become a large one."""
        return self._has_branched or any(one.jumps for one in self._data_in(output))

    def apply(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, written = operator_name(func).removesuffix("_"), written_by(func, args, kwargs)
        if name in _SHAPE_ONLY:
            return func(*args, **kwargs)
        data = self._data_in((args, kwargs))
        if not data and torch.Tag.nondeterministic_seeded not in func.tags:
            return self._constant(func, args, kwargs, name, written)
        jumps = any(one.jumps for one in data)
        takes_floats = any(x.is_floating_point() and self._data_in(x) for x in tensors_in((args, kwargs)))
        if name in ("_to_copy", "clone"):
            result, is_rounded = func(*args, **kwargs), takes_floats and data[0].is_rounded
        elif name == "embedding" and self._twin_of(args[0]) is None:
            # Only the rows that are used are rounded, since the table is large.
            result, is_rounded = self._as_used(func(*args, **kwargs)), True
        else:
            used, options = with_floats((args, kwargs), lambda x: x if x is written else self._as_used(x))
            if name in _WITH_NUMBERS and self._how.rounds_weights:
                used = [self._as_used(torch.tensor(one)).item() if isinstance(one, float) else one for one in used]
            result, is_rounded = func(*used, **options), True
            for tensor in _floats_in(result) if name not in COPIES else ():
                self._add_error(tensor, name, used)
        made = list(tensors_in(result))
        leaves_floats = name not in _POOLS and not (made and all(x.is_floating_point() or x.is_complex() for x in made))
        jumps |= takes_floats and (leaves_floats or name in _STEPS or bool(kwargs.get("rounding_mode")))
        self._has_branched |= jumps and not made
        for storage in _memory_of(made):
            self._data[storage] = _Data(is_rounded, jumps)
            self._twins.pop(storage, None)
        return result

    def _constant(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str, written: torch.Tensor | None
    ) -> Any:
        result, read = func(*args, **kwargs), _floats_in((args, kwargs))
        for storage in _memory_of(written):
            self._twins.pop(storage, None)
        has_twins = any(self._twin_of(tensor) is not None for tensor in read)
        # Without a twin, a constant is rounded as a weight is.
        if written is not None or not (read and _floats_in(result)) or (name in COPIES and not has_twins):
            return result
        others, options = with_floats((args, kwargs), self._as_used)
        for exact, rounded in zip(_floats_in(result), _floats_in(func(*others, **options)), strict=True):
            if name not in COPIES:
                rounded = rounded + _error(rounded, self._how.constant_split) * self._how.constant_gain
            if exact.shape == rounded.shape:
                memory = exact.untyped_storage()
                self._twins[memory] = exact.new_zeros(memory.nbytes() // exact.element_size())
                if (twin := self._twin_of(exact)) is not None:
                    twin.copy_(rounded)
        return result

    def _data_in(self, value: object) -> list[_Data]:
        return [self._data[storage] for storage in _memory_of(value) if storage in self._data]

    def _twin_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        flat = self._twins.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        return None if flat is None else flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _as_used(self, tensor: torch.Tensor) -> torch.Tensor:
        """A float argument as a device would hold it."""
        how = self._how
        if not _floats_in(tensor):
            return tensor
        if data := self._data_in(tensor):
            return tensor if data[0].is_rounded else tensor + _error(tensor, how.tensor_split) * how.tensor_gain
        if (twin := self._twin_of(tensor)) is not None:
            return twin
        return tensor + _error(tensor, how.constant_split) * how.constant_gain if how.rounds_weights else tensor

    def _add_error(self, result: torch.Tensor, name: str, args: Sequence[Any]) -> None:
        how = self._how
        if not (how.tensor_gain and result.numel()):
            return
        error = _error(result, how.tensor_split).mul_(how.tensor_gain * self._roundings(name, args, result))
        if name == "gelu" and args[0] is not result:
            # Exporters spell it x * (1 + erf) / 2, which for a negative x keeps few of the bits of erf.
            x = args[0].clamp(-_LARGEST, _LARGEST)
            error += _error(torch.erf(x / math.sqrt(2)), how.tensor_split) * x * (how.tensor_gain / 2)
        result += error + how.offset if name in _ABSOLUTE else error

    def _roundings(self, name: str, args: Sequence[Any], result: torch.Tensor) -> float:
        """How many roundings the sums inside an operator are worth."""
        how, growth = self._how, 0.0
        if name in PRODUCTS:
            growth = args[PRODUCTS[name]].shape[-1] * how.per_term
        elif name == "convolution":
            x, weight, _, strides, _, dilations, is_transposed = args[:7]
            is_dense = not is_transposed and {*strides, *dilations} == {1} and weight.ndim > 3
            if how.is_fine and how.winograd and is_dense and weight.shape[1] >= _WIDE and max(weight.shape[2:]) > 1:
                return how.winograd
            terms = weight[0].numel() * (x.numel() / result.numel() if is_transposed else 1)
            growth = terms * how.per_term
        elif name in _REDUCTIONS:
            growth = args[0].numel() / result.numel() * how.per_reduced_term
        elif name == "cumsum" and result.ndim:
            growth = result.shape[args[1]] * how.per_reduced_term
        elif how.is_fine and (name == "native_group_norm" or (name == "native_batch_norm" and args[5])):
            # They reduce over a picture, in float32 on any device. An instance norm comes as such a batch norm.
            growth = args[0].numel() / args[0].shape[1] * how.per_reduced_term
        elif how.is_fine and name.startswith("_fft_"):
            growth = how.most_growth  # at most lengths, kernels multiply by sines of large, rounded angles
        return math.sqrt(1 + min(growth, how.most_growth))


def _error(x: torch.Tensor, split: float) -> torch.Tensor:
    """With p = x * 2**s, the float32 sum (x + p) - p is x without its last s bits. Small integers lose nothing."""
    safe = x.clamp(-_LARGEST, _LARGEST)
    product = safe * split
    return (safe + product).sub_(product).sub_(safe)


def _floats_in(value: object) -> list[torch.Tensor]:
    """The float32 tensors, and the pairs of them that complex ones are."""
    dense = (tensor for tensor in tensors_in(value) if tensor.layout == torch.strided)
    real = (torch.view_as_real(x) if x.dtype == torch.complex64 and not x.is_conj() else x for x in dense)
    return [tensor for tensor in real if tensor.dtype == torch.float32]


def _memory_of(value: object) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if tensor.layout == torch.strided]
