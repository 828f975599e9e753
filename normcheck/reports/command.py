"""The command that repeats one run."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, TypeAlias

from normcheck.plan.fetch import Url
from normcheck.schema.results import Job, Run
from normcheck.schema.spec import Base, ImageOptions, JobSpec, Limits, TensorFile

# Values by the names of JobFlags' fields, and `file` for a job file.
Typed: TypeAlias = Mapping[str, Any]
# They say where a job came from or how long it queues, and would file the repeat under the original.
_LEFT_OUT = {"branch", "commit", "label", "priority", "queue_timeout"}
_SAME_NAME = ("reference", "seed", "time", "timeout", "diagnose_time", "compare_time", "zero_missing", "profile")


def reproduce(job: Job, run: Run, typed: Typed | None = None) -> str:
    """Only what was typed knows the paths. Without it, files go by their names, as if all lay in one folder."""
    flags = {name: value for name, value in (typed or _flags(job.spec)).items() if name not in _LEFT_OUT}
    flags["target"] = run.target
    if "file" in flags and "name" not in flags:
        flags["only"] = job.name
    if job.spec.baseline:
        # The branch may have moved on.
        flags["baseline"] = (job.spec.base or Base()).job or job.spec.baseline
    model = _without_secrets(flags.pop("model", ""))
    needs_service = job.spec.baseline or any(op.file is None for op in job.spec.custom_ops)
    if needs_service:
        # Left to git, a repeat that passes would become the baseline of whatever is checked out.
        flags |= {"branch": "repeat", "commit": "repeat"}
    words = ["normcheck", "submit" if needs_service else "run"]
    words += [f"./{model}" if model.startswith("-") else model] if model else []
    for name, values in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for value in values if isinstance(values, list) else [values]:
            if value is not None and value is not False:
                words += [flag] if value is True else [flag, _without_secrets(str(value))]
    return shlex.join(words)


def _without_secrets(value: str) -> str:
    """A URL, which may follow `NAME=`, loses its password and its query."""
    starts = (0, *(at + 1 for at, sign in enumerate(value) if sign == "="))
    return next((value[:at] + str(Url(value[at:])) for at in starts if Url.matches(value[at:])), value)


def _flags(spec: JobSpec) -> Typed:
    given, base = spec.model_dump(exclude_defaults=True), spec.base or Base()
    files = {"model": spec.model, "config": spec.config, "reference_model": spec.reference_model}
    files |= {} if spec.baseline else {"base_model": base.model, "base_config": base.config}
    swept = {name: [_joined(point[name]) for point in spec.sweep if name in point] for p in spec.sweep for name in p}
    return {
        **{name: file.filename for name, file in files.items() if file},
        "target": spec.targets,
        "inputs": list(_tensors(spec.inputs)),
        "expected": list(_tensors(spec.expected)),
        "custom_op": [f"{op.name}={op.file.filename}" if op.file else op.name for op in spec.custom_ops],
        "name": spec.name if spec.name != spec.model.filename else None,
        **{name: given.get(name) for name in _SAME_NAME},
        "output": spec.outputs,
        "checks": (",".join(spec.checks) or "none") if "checks" in given else None,
        **{limit: list(_limits(spec, limit)) for limit in Limits.model_fields},
        "shape": [f"{name}={_joined(shape)}" for name, shape in spec.shapes.items()],
        "sweep": [f"{name}={','.join(dict.fromkeys(shapes))}" for name, shapes in swept.items()],
        "range": [f"{name}={_joined(ends, ':')}" for name, ends in spec.ranges.items()],
        "layout": [f"{name}={layout}" for name, layout in spec.layouts.items()],
        **_image(spec.image),
        "declare_input": [f"{info.name}={info.with_layout()}" for info in spec.declared.inputs],
        "declare_output": [f"{info.name}={info.with_layout()}" for info in spec.declared.outputs],
        "base_target": base.target,
        "margin": f"{spec.margin * 100:.12g}%" if "margin" in given else None,
        "memory": spec.memory_mb,
        "no_fallback": not spec.allow_fallback,
        "no_diagnose": not spec.diagnose,
    }


def _tensors(files: Iterable[TensorFile]) -> Iterator[str]:
    """The files of a test folder are one set only when their folder is named."""
    last_folder = None
    for file in files:
        folder = str(PurePosixPath(file.filename).parent)
        if file.name or folder == "." or file.suffix != ".pb":
            yield f"{file.name}={file.filename}" if file.name else file.filename
        elif folder != last_folder:
            yield folder
        last_folder = folder


def _limits(spec: JobSpec, limit: str) -> Iterator[str]:
    for prefix, limits in (("", spec.rule), *((f"{name}=", own) for name, own in spec.rule.outputs.items())):
        if (value := getattr(limits, limit)) is not None:
            yield f"{prefix}{value}"


def _image(options: ImageOptions) -> dict[str, str]:
    return {
        f"image_{name}": value if name == "order" else _joined(value, "x" if name == "size" else ",")
        for name, value in options.model_dump(exclude_defaults=True).items()
    }


def _joined(values: Iterable[float], separator: str = "x") -> str:
    return separator.join(map(str, values))
