"""The file that stands for a live PyTorch module during `verify`. See `runtimes/torch/live.py`."""

from pathlib import Path

from normcheck.formats.base import Format, ModelInfo
from normcheck.formats.narrowing import NARROW_TYPES, Narrowing
from normcheck.runtimes.torch.live import module_of


def read(path: Path, config: Path | None = None) -> ModelInfo:
    live = module_of(path)
    narrow = NARROW_TYPES.get(live.float_type or "")
    return ModelInfo(
        live.signature,
        precision=narrow or "f32",
        narrowing={info.name: Narrowing(narrow, narrow) for info in live.signature.outputs if narrow},
        random=live.random,
        random_operators=("forward",) if live.random else (),
        invented_names=live.invented_names,
    )


FORMAT = Format("module", "live PyTorch", (".module",), read, ("pytorch:eager",), by_content=False)
