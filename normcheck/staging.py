"""Lay a model's files out as its runtime expects them, and describe that to an adapter."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from normcheck.formats import onnx
from normcheck.plan import Plan
from normcheck.runtimes.base import Setup
from normcheck.schema.targets import Target


@dataclass(frozen=True)
class StagedModel:
    plan: Plan
    model: Path
    config: Path | None

    def setup(self, target: Target, *, timed: bool = False) -> Setup:
        plan = self.plan
        return Setup(
            device=target.device,
            format=plan.format.name,
            model=str(self.model),
            config=str(self.config) if self.config else None,
            shapes={name: list(shape) for name, shape in plan.shapes.items()},
            outputs=list(plan.outputs),
            external_data=list(plan.external_data),
            index=target.index,
            precision=target.precision,
            threads=int(target.keys.get("threads", 0)) or None,
            optimize="optimize" not in target.keys,
            options=target.own_options | {key: str(plan.attachments[name]) for key, name in target.files.items()},
            custom_ops={name: str(path) for name, path in plan.custom_ops.items()},
            unused_inputs=sorted(plan.model.unused_inputs),
            model_precision=plan.model.precision,
            timed=timed,
        )


@contextmanager
def stage(plan: Plan) -> Iterator[StagedModel]:
    final = {info.name for info in plan.model.signature.outputs}
    inner = [name for name in plan.outputs if name not in final] if plan.format is onnx.FORMAT else []
    if not inner and _usable_in_place(plan):
        yield StagedModel(plan, plan.model_path, plan.config_path)
        return
    with tempfile.TemporaryDirectory(prefix="normcheck-") as scratch:
        # Named after the folder, so that no external data file can have the same name.
        model = Path(scratch, Path(scratch).name + plan.format.suffixes[0])
        config = model.with_suffix(plan.format.config_suffix or "") if plan.config_path else None
        if inner:
            onnx.expose(plan.model_path, inner, model)
        else:
            _place(plan.model_path, model, link=not plan.external_data)
        if plan.config_path and config:
            _place(plan.config_path, config, link=True)
        for location, source in plan.external_data.items():
            Path(scratch, location).parent.mkdir(parents=True, exist_ok=True)
            _place(source, Path(scratch, location), link=False)
        yield StagedModel(plan, model, config)


def _usable_in_place(plan: Plan) -> bool:
    """Runtimes go by suffix, and refuse external data that is reached through a link of either kind."""
    folder = plan.model_path.parent
    return (
        plan.model_path.suffix == plan.format.suffixes[0]
        and (plan.config_path is None or plan.config_path.suffix == plan.format.config_suffix)
        and not (plan.external_data and plan.model_path.is_symlink())
        and all(
            path.resolve() == folder.resolve() / location and path.stat().st_nlink == 1
            for location, path in plan.external_data.items()
        )
    )


def _place(source: Path, destination: Path, *, link: bool) -> None:
    if link:
        with suppress(OSError):  # another file system
            destination.hardlink_to(source.resolve())
            return
    shutil.copyfile(source, destination)
