"""A layer: one node of any model, with the place in the PyTorch program that it came from, where that is known."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in [^\n]*(?:\n(?!\s*File ")([^\n]*))?')
_OWN_CODE = re.compile(r"[\\/]torch[\\/](nn|_\w+|fx|export|utils|functional\.py|overrides\.py)|^<eval_with_key>")
_LONGEST_CODE = 200


@dataclass(frozen=True)
class Layer:
    name: str
    operator: str
    # Tensors, by name. A layer of PyTorch that turns a tensor into a Python value has no outputs.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The path of the module, which is empty for the outermost one, and its line as `FILE:LINE: CODE`.
    module: str | None = None
    source: str | None = None
    # The names that its first output had before a conversion.
    former_names: tuple[str, ...] = ()


def source_line(frames: Iterable[tuple[str, int, str]]) -> str | None:
    """The innermost line outside PyTorch's own code. The frames, of file, line and code, come outermost first."""
    outside = [frame for frame in frames if not _OWN_CODE.search(frame[0])]
    for file, line, code in outside[-1:]:
        return f"{file}:{line}: {code.strip()[:_LONGEST_CODE]}".removesuffix(": ")
    return None


def source_in_trace(stack_trace: str) -> str | None:
    """That line, in a stack trace as Python prints it."""
    return source_line((file, int(line), code) for file, line, code in _FRAME.findall(stack_trace))
