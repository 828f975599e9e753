"""The command that repeats one run."""

import shlex

from normcheck.plan.fetch import Url
from normcheck.schema.flags import Typed
from normcheck.schema.results import Job, Run
from normcheck.schema.spec import FLAGS, TYPED_FLAGS, Base, JobSpec


def reproduce(job: Job, run: Run, typed: Typed | None = None) -> str:
    """Write the command that repeats a run. In `typed`, `file` is a job file.

    Only what was typed knows the paths. Without it, files go by their names, as if all lay in one folder.
    """
    flags = {key: value for key, value in (typed or _as_typed(job.spec)).items() if key == "file" or FLAGS[key].repeat}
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
        # The repeat may be typed in another checkout, and its baseline is in this job's project.
        flags |= {"project": job.project} if job.project else {}
    words = ["normcheck", "submit" if needs_service else "run"]
    words += [f"./{model}" if model.startswith("-") else model] if model else []
    for name, values in flags.items():
        flag = f"--{name.replace('_', '-')}"
        for value in values if isinstance(values, list) else [values]:
            if value is not None and value is not False:
                words += [flag] if value is True else [flag, _without_secrets(str(value))]
    return shlex.join(words)


def _as_typed(spec: JobSpec) -> Typed:
    """Give the flags that ask for this job. A baseline finds its own model, and a model is named after its file."""
    implied = {"base": Base(target=spec.base.target)} if spec.baseline and spec.base else {}
    spec = spec.model_copy(update=implied | {"name": None if spec.name == spec.model.filename else spec.name})
    typed = {key: flag.write(spec) for key, flag in TYPED_FLAGS.items()}
    # Only beside these does a flag at its default say anything.
    for name in spec.image.stated if spec.dataset or spec.preprocessor or spec.image.std else ():
        flag = FLAGS[f"image_{name}"]
        typed[flag.key] = flag.codec.write(getattr(spec.image, name))
    return typed


def _without_secrets(value: str) -> str:
    """Take the password and the query out of a URL, which may follow `NAME=`."""
    starts = (0, *(at + 1 for at, sign in enumerate(value) if sign == "="))
    return next((value[:at] + str(Url(value[at:])) for at in starts if Url.matches(value[at:])), value)
