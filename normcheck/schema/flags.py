"""What a flag is. `spec.py` declares one on each field that people can set, and those make the table of options."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from types import UnionType
from typing import Annotated, Any, TypeAlias, Union, get_args, get_origin

from pydantic import BaseModel, Field

from normcheck.schema.codecs import AS_TYPED, FILENAMES, NEGATED, Codec, before_last_equals, read_number, split_named

# What a person typed, by each flag's key.
Typed: TypeAlias = Mapping[str, Any]
# The names that lead from a job to one of its fields, such as `("image", "size")`.
Place: TypeAlias = tuple[str, ...]


class Group(StrEnum):
    """The headings of `--help`, in their order."""

    JOB = "Job"
    FILES = "Files"
    GIVEN = "Given tensors"
    DATA = "Data set"
    LANGUAGE = "Language model"
    GENERATED = "Generated inputs"
    SIGNATURE = "Signature"
    RULE = "Rule"
    LATENCY = "Latency"
    LIMITS = "Limits"
    LABELS = "Labels"


@dataclass(frozen=True, eq=False)
class Flag:
    """One option: a flag of the command line, a key of job files, and a field of the API's form."""

    group: Group
    # What `--help` shows for the value. None for files that the command line finds by itself: only the form has them.
    metavar: str | None
    help: str
    codec: Codec = AS_TYPED
    # The flag's name with underscores. It defaults to the field's name.
    key: str = ""
    # The label and the placeholder on the dashboard's form, which shows only the flags that have them.
    page: tuple[str, str] | None = None
    # False for what says where a job came from or how it queues. With that, a repeat would be filed as the original.
    repeat: bool = True
    # `flags_of` takes the rest from the field.
    place: Place = ()
    typed: Any = str
    default: Any = None

    @property
    def spelt(self) -> str:
        return f"--{self.key.replace('_', '-')}"

    @property
    def many(self) -> bool:
        return get_origin(self.typed) is list

    @property
    def full_help(self) -> str:
        return f"{self.help} Default: {self.default:g}." if type(self.default) in (int, float) else self.help

    def read(self, typed: Any) -> Iterator[tuple[Place, Any]]:
        """Give each field that the typed value sets, with its value."""
        yield self.place, self.codec.read(self.spelt, typed)

    def write(self, job: BaseModel) -> Any:
        """Give what must be typed for the job's value, or None if that is the default."""
        value = value_at(job, self.place)
        return None if value is None or value == self.default else self.codec.write(value)

    def __call__(self, schema: dict[str, Any]) -> None:
        """Describe the field in the API's JSON schema. Pydantic calls this, as the field's `json_schema_extra`."""
        schema["description"] = f"If false: {self.help}" if self.codec is NEGATED else self.help


class LimitFlag(Flag):
    """A limit of the rule. It is for all outputs or, typed as `OUTPUT=LIMIT`, for one."""

    def read(self, typed: Any) -> Iterator[tuple[Place, Any]]:
        *rule, limit = self.place
        for output, text in split_named(self.spelt, typed, ""):
            yield (*rule, "outputs", output, limit) if output else self.place, read_number(self.spelt, text)

    def write(self, job: BaseModel) -> list[str]:
        rule, limit = value_at(job, self.place[:-1]), self.place[-1]
        by_prefix = {"": rule} | {f"{output}=": own for output, own in rule.outputs.items()}
        return [f"{prefix}{value}" for prefix, own in by_prefix.items() if (value := getattr(own, limit)) is not None]


@dataclass(frozen=True, eq=False)
class FileFlag(Flag):
    """An option that names files: paths or URLs where it is typed, and uploads in the API's form."""

    # What text means in the form's field, if that takes text as well as files.
    or_text: str = ""


class ChainFlag(FileFlag):
    """The flag that names a job's originals, nearest first. Its own field holds only the last of them."""

    def write(self, job: BaseModel) -> list[str]:
        return [original.model.filename for original in value_at(job, ("originals",))]


def option(
    default: Any,
    group: Group,
    metavar: str,
    help: str,
    codec: Codec = AS_TYPED,
    key: str = "",
    *,
    page: tuple[str, str] | None = None,
    repeat: bool = True,
    **bounds: Any,
) -> Any:
    """Declare a field with its flag. `bounds` are pydantic's, such as `ge`, and `Flag` explains the rest."""
    return Field(default, json_schema_extra=Flag(group, metavar, help, codec, key, page, repeat), **bounds)


def limit(metavar: str, help: str, page: tuple[str, str] | None = None, **bounds: Any) -> Any:
    """Declare a limit of the rule with its flag."""
    codec = Codec(typed=list[str], item_name=before_last_equals)
    flag = LimitFlag(Group.RULE, f"[OUTPUT=]{metavar}", help, codec, page=page)
    return Field(None, json_schema_extra=flag, **bounds)


def file_option(
    default: Any,
    metavar: str | None,
    help: str,
    key: str = "",
    codec: Codec = FILENAMES,
    *,
    page: str = "",
    or_text: str = "",
) -> Any:
    """Declare a field that holds a file, or a list of files, with its flag."""
    flag = FileFlag(Group.FILES, metavar, help, codec, key, (page, "") if page else None, or_text=or_text)
    return Field(default, json_schema_extra=flag)


def chain_option(metavar: str, help: str) -> Any:
    """Declare the field of the last original, with the flag that names them all."""
    flag = ChainFlag(Group.FILES, metavar, help, Codec(typed=list[str]))
    return Field(None, json_schema_extra=flag)


def flags_of(model: type[BaseModel]) -> dict[str, Flag]:
    """Collect the flags of a model's fields and of the models inside it, by key: the required ones, then by group."""
    flags = sorted(_declared(model, ()), key=lambda flag: (flag.default is not ..., list(Group).index(flag.group)))
    return {flag.key: flag for flag in flags}


def _declared(model: type[BaseModel], outer: Place) -> Iterator[Flag]:
    for name, info in model.model_fields.items():
        kind: Any = info.annotation
        while get_origin(kind) in (Annotated, Union, UnionType):
            kind = get_args(kind)[0]
        if isinstance(flag := info.json_schema_extra, Flag):
            implied = kind if kind in (bool, int, float) else list[str] if get_origin(kind) in (list, dict) else str
            typed, default = flag.codec.typed or implied, ... if info.is_required() else info.default
            yield replace(flag, key=flag.key or name, place=(*outer, name), typed=typed, default=default)
        elif isinstance(kind, type) and issubclass(kind, BaseModel):
            yield from _declared(kind, (*outer, name))


def value_at(job: BaseModel, place: Place) -> Any:
    """Give the job's value at a place, or None if a model on the way is missing."""
    value: Any = job
    for name in place:
        value = None if value is None else getattr(value, name)
    return value


def nested(values: Iterable[tuple[Place, Any]]) -> dict[str, Any]:
    """Put each value but None at its place in nested dictionaries, for a model to validate."""
    root: dict[str, Any] = {}
    for (*outer, name), value in values:
        if value is not None:
            level = root
            for step in outer:
                level = level.setdefault(step, {})
            level[name] = value
    return root
