"""A record as a folder: `record.json`, in which each array is a number, and beside it `NUMBER.npy` for each."""

import json
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias

import numpy as np
from pydantic import ConfigDict, PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter, ValidationInfo

from normcheck.errors import InputError
from normcheck.runtimes.values import structure_of, with_structure
from normcheck.signature import Array

# Raise it when a key goes or changes its meaning.
_VERSION = 1
_INDEX = "record.json"


def _number(array: Array, info: SerializationInfo[dict[int, tuple[int, Array]]]) -> int:
    return info.context.setdefault(id(array), (len(info.context), array))[0]


def _array(number: int, info: ValidationInfo[list[Array]]) -> Array:
    return info.context[number]


# An array in a record. One that stands in several places is written once.
RecordedArray: TypeAlias = Annotated[Array, PlainValidator(_array), PlainSerializer(_number)]


class Record:
    """The base of a dataclass that can be written to a folder and read back. Nothing is ever unpickled."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    def save(self, folder: Path) -> None:
        arrays: dict[int, tuple[int, Array]] = {}
        content = TypeAdapter(type(self)).dump_python(self, mode="json", context=arrays)
        folder.mkdir(parents=True, exist_ok=True)
        # The index goes first and comes last, so that a folder which was cut short cannot be read.
        (folder / _INDEX).unlink(missing_ok=True)
        for number, array in arrays.values():
            np.save(folder / f"{number}.npy", with_structure(array, ()), allow_pickle=False)
        index = {"kind": type(self).__name__, "version": _VERSION, "arrays": len(arrays), "content": content}
        index["structures"] = [structure_of(array) for _, array in arrays.values()]
        (folder / _INDEX).write_text(json.dumps(index, indent=1))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            index: dict[str, Any] = json.loads((folder / _INDEX).read_bytes())
            if (index["kind"], index["version"]) != (cls.__name__, _VERSION):
                raise ValueError(f"it has a record of kind {index['kind']}, version {index['version']}")
            arrays = [np.load(folder / f"{number}.npy", allow_pickle=False) for number in range(index["arrays"])]
            arrays = [with_structure(*pair) for pair in zip(arrays, index["structures"], strict=True)]
            return TypeAdapter(cls).validate_python(index["content"], context=arrays)
        except (OSError, EOFError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{folder} holds no readable {cls.__name__.lower()}: {error}") from None
