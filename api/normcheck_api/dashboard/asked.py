"""What a job asked for, in words that tell it from another."""

from collections.abc import Iterable, Iterator

from normcheck.schema.flags import Flag, LimitFlag, value_at
from normcheck.schema.results import Job
from normcheck.schema.spec import FILE_FLAGS, FLAGS, CustomOp, File, JobSpec, TensorFile

# These say where a job came from, which its heading shows.
_ORIGIN = ("name", "branch", "commit", "project", "sha256")
_OF_ORIGINALS = ("reference_config", "reference_data")


def asked(spec: JobSpec) -> dict[str, str]:
    """Give every option that is not at its default, by its flag's name. Files are told apart by their content."""
    found = {key: _written(flag, spec) for key, flag in FLAGS.items() if key not in (*_ORIGIN, *_OF_ORIGINALS)}
    found["reference_model"] = _listed([file for original in spec.originals for file in original.files()])
    if base := spec.base:
        found |= {"base_job": base.job, "base_attachments": _listed(base.attachments)}
    if spec.image.stated and (spec.dataset or spec.preprocessor):
        found["image_overrides"] = _listed(spec.image.stated)
    return {key.replace("_", " "): text for key, text in found.items() if text}


def differences(base: Job, candidate: Job) -> Iterator[tuple[str, str, str]]:
    """Give each option in which two jobs differ, with both values."""
    # The service chooses a reference for a job that names none.
    sides = [asked(job.spec) | ({"reference": job.reference} if job.reference else {}) for job in (base, candidate)]
    for key in sides[0] | sides[1]:
        before, after = (side.get(key) or _unset(key) for side in sides)
        if before != after:
            yield key, before, after


def _written(flag: Flag, spec: JobSpec) -> str | None:
    value = value_at(spec, flag.place) if flag.key in FILE_FLAGS else flag.write(spec)
    if isinstance(value, list):
        # The order of values that have names means nothing.
        has_names = isinstance(flag, LimitFlag) or (flag.codec.item_name and flag.key not in FILE_FLAGS)
        return _listed(sorted(value) if has_names or flag.key == "target" else value)
    return None if value is None else _word(value)


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(_word, values))


def _word(value: object) -> str:
    if isinstance(value, CustomOp):
        return f"{value.name}={_word(value.file)}" if value.file else value.name
    if isinstance(value, File):
        name = f"{value.name}=" if isinstance(value, TensorFile) and value.name else ""
        return f"{name}{value.filename} ({value.sha256[:8]})"
    return "yes" if value is True else str(value)


def _unset(key: str) -> str:
    flag = FLAGS.get(key.replace(" ", "_"))
    if flag and flag.typed is bool:
        return "no"
    return f"{flag.default:g}" if flag and type(flag.default) in (int, float) and flag.typed is not str else "not set"
