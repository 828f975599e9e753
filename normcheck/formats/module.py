"""The file that stands for a live PyTorch module during `verify`. See `runtimes/torch/live.py`."""

from pathlib import Path

from normcheck.formats.base import Format, ModelInfo
from normcheck.runtimes.torch.live import module_of


def read(path: Path, config: Path | None = None) -> ModelInfo:
    live = module_of(path)
    return ModelInfo(live.signature, random=live.random, random_operators=(path.stem,) if live.random else ())


FORMAT = Format("module", "live PyTorch", (".module",), read, ("pytorch:eager",), by_content=False)
