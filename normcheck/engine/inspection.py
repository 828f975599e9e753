"""`normcheck inspect`: a model's signature by its file, by runtimes, and against a declared one."""

from collections.abc import Callable
from dataclasses import replace

from normcheck import formats
from normcheck.engine.local import plan_here, run_jobs
from normcheck.errors import InputError
from normcheck.judge.signature import declared_problems
from normcheck.plan.flags import JobFlags
from normcheck.plan.request import JobRequest
from normcheck.sandbox.host import is_installed
from normcheck.schema.results import Document, Outcome, Run, Verdict, verdict_of
from normcheck.schema.targets import Target, known_targets
from normcheck.signature import Signature, TensorInfo


class RuntimeView(Document):
    """How one runtime sees the model."""

    target: str
    # Null if the runtime did not get as far as describing the model.
    agrees: bool | None
    message: str
    signature: Signature | None = None


class FreeSize(Document):
    """A size for which the file declares a range."""

    name: str
    min: int
    # Null if there is no limit.
    max: int | None
    traced: int | None


class Inspection(Document):
    """The document of `inspect --json`."""

    name: str
    format: str
    sha256: str
    verdict: Verdict
    batch_size: int | None
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    free_sizes: list[FreeSize]
    # Between the model and what was declared.
    differences: list[str]
    runtimes: list[RuntimeView]


def inspect_model(flags: JobFlags, progress: Callable[[str], None]) -> Inspection:
    """Describe a model. With no target, a runtime is asked only if the file leaves something unsaid."""
    settled = {"checks": "signature", "time": 0, "no_diagnose": True, "target": flags.target or ["onnx:cpu"]}
    job = flags.model_copy(update=settled).request()
    spec = job.spec
    config = job.locate(spec.config) if spec.config else None
    model_format, model = formats.read_model(spec.model.filename, job.locate(spec.model), config, spec.targets)
    signature = model.signature
    unsaid = model.opaque or any(None in (i.dtype, i.shape) for i in (*signature.inputs, *signature.outputs))
    runs: list[Run] = []
    views: list[RuntimeView] = []
    if flags.target:
        runs = run_jobs([plan_here(job)], progress)[0].runs
    elif unsaid:
        readers = [t for t in known_targets() if model_format.name in t.adapter.formats]
        readers = [*map(Target.parse, model_format.references), *readers]
        helper = str(next(filter(is_installed, readers), readers[0]))
        try:
            plan = plan_here(JobRequest(spec.model_copy(update={"targets": [helper]}), job.paths))
            runs = run_jobs([plan], progress)[0].runs
        except InputError as error:
            if model.opaque:
                raise
            views.append(RuntimeView(target=helper, agrees=None, message=f"not asked: {error}"))
    views += map(_view, runs)
    if seen := next((view.signature for view in views if view.signature), None):
        signature = seen if model.opaque else _filled(signature, seen)
    differences = list(declared_problems(spec.declared, signature)) if seen or not model.opaque else []
    outcomes: list[Outcome | None] = ["mismatch" if differences else "pass"]
    if flags.target or model.opaque:
        outcomes += ["pass" if view.agrees else run.outcome for view, run in zip(views, runs, strict=True)]
    return Inspection(
        name=spec.model_name,
        format=model_format.title,
        sha256=spec.model.sha256,
        verdict=verdict_of(outcomes),
        batch_size=signature.batch_size,
        inputs=signature.inputs,
        outputs=signature.outputs,
        free_sizes=[
            FreeSize(name=name, min=low, max=high, traced=model.traced_sizes.get(name))
            for name, (low, high) in model.size_ranges.items()
        ],
        differences=differences,
        runtimes=views,
    )


def _view(run: Run) -> RuntimeView:
    check = next(check for check in run.checks if check.name == "signature")
    message = "has the same view" if check.passed else run.message or ""
    return RuntimeView(target=run.target, agrees=check.passed, message=message, signature=run.signature)


def _filled(in_file: Signature, seen: Signature) -> Signature:
    theirs = {info.name: info for info in (*seen.inputs, *seen.outputs)}

    def fill(info: TensorInfo) -> TensorInfo:
        other = theirs.get(info.name, info)
        return replace(info, dtype=info.dtype or other.dtype, shape=other.shape if info.shape is None else info.shape)

    return Signature(tuple(map(fill, in_file.inputs)), tuple(map(fill, in_file.outputs)))
