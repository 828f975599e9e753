"""Named sizes: an output that shares a size's name with an input must have that input's size.

Exporters also put names where they do not belong, such as `height` on a detector's smaller map or `sequence` on a
pooled embedding. So a size counts as broken only where no right model would give it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from normcheck.records.expectation import Expectation, Expected, input_set
from normcheck.records.trace import Trace
from normcheck.signature import TensorInfo

_PLACEHOLDER = re.compile(r"none|null|unk.*|dynamic|dyn|dim|-1|\?|\*", re.IGNORECASE)
_BATCH = re.compile(r"\w*batch(_?(size|dim|axis))?|n|b|bs", re.IGNORECASE)
# The first axis of an input counts samples under any other name too, but for those of time, which may shrink.
_TIME = re.compile(r"[tl]|.*(time|seq|len|frame|step|token).*", re.IGNORECASE)


class _Seen(NamedTuple):
    """A named size in one call: what the inputs had, and the output's whole shape."""

    sample: Expected
    fed: int
    shape: tuple[int, ...]


def broken_sizes(expectation: Expectation, trace: Trace) -> Iterator[str]:
    """Where an output does not keep a size that it shares by name with an input."""
    for name, info in expectation.outputs.items():
        for axis, symbol in enumerate(info.shape or ()):
            if isinstance(symbol, str) and name not in expectation.sized_by_values:
                seen = list(_calls(expectation, trace, info, symbol))
                for sample, fed, shape in _unexplained(seen, info, axis, _is_batch(symbol, expectation))[:1]:
                    yield (
                        f"output {name!r} is declared as {info}, but is {list(shape)} "
                        f"for {input_set(sample)}, where {symbol} is {fed}"
                    )


def _is_batch(symbol: str, expectation: Expectation) -> bool:
    leads = any(info.shape and info.shape[1:] and info.shape[0] == symbol for info in expectation.signature.inputs)
    return bool(_BATCH.fullmatch(symbol) or (leads and not _TIME.fullmatch(symbol)))


def _calls(expectation: Expectation, trace: Trace, output: TensorInfo, symbol: str) -> Iterator[_Seen]:
    """The calls in which the inputs give that name one size. An output that the user stored has the right shape."""
    declared = {info.name: info.shape for info in expectation.signature.inputs if symbol in (info.shape or ())}
    if _PLACEHOLDER.fullmatch(symbol) or any(shape and shape.count(symbol) > 1 for shape in declared.values()):
        return
    samples = {sample.label: sample for sample in expectation.samples}
    for call in trace.calls:
        sample, got = samples[call.sample], call.outputs.get(output.name)
        fed = {
            size
            for name, shape in declared.items()
            for named, size in zip(shape or (), sample.shapes.get(name, ()), strict=False)
            if named == symbol
        }
        computed = output.name in sample.outputs and output.name not in sample.stored
        if computed and len(fed) == 1 and got is not None and got.ndim == len(output.shape or ()):
            yield _Seen(sample, fed.pop(), got.shape)


def _unexplained(seen: list[_Seen], output: TensorInfo, axis: int, is_batch: bool) -> list[_Seen]:
    """The calls whose size differs from the inputs' in a way that a misplaced name does not explain."""
    declared, sizes = output.shape or (), {one.shape[axis] for one in seen}
    wrong = [one for one in seen if one.shape[axis] != one.fed]
    if axis == 0 and len(declared) > 2:
        # A recurrent layer's state has its batch second.
        wrong = [one for one in wrong if one.shape[1] != one.fed or (isinstance(declared[1], int) and one.fed > 1)]
    # Tracing leaves one size for every input, which is right for the one that was traced.
    if len(sizes) == 1 and any(one.fed in sizes for one in seen):
        return wrong
    if axis == 0 and is_batch:
        # The batch may have been merged with another axis.
        merged = all(one.fed and one.shape[0] % one.fed == 0 for one in seen)
        return [] if merged and len(sizes) >= len({one.fed for one in seen}) else wrong
    return []
