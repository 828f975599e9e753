"""What a job asked for, in words that tell it from another."""

from collections.abc import Iterator

from normcheck.schema.flags import Flag, LimitFlag, value_at
from normcheck.schema.results import Job
from normcheck.schema.spec import FILE_FLAGS, FLAGS, CustomOp, File, JobSpec, TensorFile

# These say where a job came from, which its heading shows.
_ORIGIN = ("name", "branch", "commit", "project", "sha256")
_MOST_VALUES = 4
_OF_ORIGINALS = ("reference_config", "reference_data")


def asked(spec: JobSpec) -> dict[str, list[str]]:
    """Give the values of every option that is not at its default. Files are told apart by their content."""
    found = {key: _values(flag, spec) for key, flag in FLAGS.items() if key not in (*_ORIGIN, *_OF_ORIGINALS)}
    found["reference_model"] = [file for original in spec.originals for file in original.files()]
    found["prompt"] = list(map(repr, spec.prompt))
    if base := spec.base:
        found |= {"base_job": [*filter(None, [base.job])], "base_attachments": [*base.attachments]}
        if fed := base.feeding:
            found["base_feeding"] = [*fed.files(), *(f"{key}={value}" for key, value in fed.image.items() if value)]
    if spec.dataset or spec.preprocessor:
        found["image_overrides"] = [*spec.image.stated]
    return {key.replace("_", " "): list(map(_word, values)) for key, values in found.items() if values}


def differences(base: Job, candidate: Job) -> Iterator[tuple[str, str, str]]:
    """Give each option in which two jobs differ, with both values. Of a long list, only what differs is given."""
    # The service chooses a reference for a job that names none.
    sides = [asked(job.spec) | ({"reference": [job.reference]} if job.reference else {}) for job in (base, candidate)]
    for key in sides[0] | sides[1]:
        before, after = (side.get(key) or [_unset(key)] for side in sides)
        if before != after:
            yield key, _apart(before, after), _apart(after, before)


def _apart(own: list[str], other: list[str]) -> str:
    if len(own) <= _MOST_VALUES or sorted(own) == sorted(other):
        return ", ".join(own)
    only = [value for value in own if value not in other]
    return ", ".join([*only, f"{len(own) - len(only)} that both have"])


def _values(flag: Flag, spec: JobSpec) -> list[object]:
    value = value_at(spec, flag.place) if flag.key in FILE_FLAGS else flag.write(spec)
    if not isinstance(value, list):
        return [] if value is None else [value]
    # The order of values that have names means nothing.
    has_names = isinstance(flag, LimitFlag) or (flag.codec.item_name and flag.key not in FILE_FLAGS)
    return sorted(value) if has_names or flag.key == "target" else value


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
