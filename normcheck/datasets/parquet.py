"""Parquet, in one file or in Hugging Face's shards."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from normcheck.datasets.files import Files, printable, reading
from normcheck.datasets.source import Chunks, Column, stretches
from normcheck.datasets.tables import Table, column_of
from normcheck.errors import InputError
from normcheck.signature import Array

# About this much is unpacked at a time, however large the file's groups of rows are.
_BATCH_BYTES = 2**21


class Parquet(Table):
    def __init__(self, name: str, files: Files, parts: list[str]) -> None:
        super().__init__(name, files, parts)
        # The number of rows in each group of each file, and the bytes that a row of each column unpacks to.
        self._groups: list[list[int]] = []
        self._row_bytes: dict[str, int] = {}
        schemas = []
        for part in parts:
            with self._opened(part) as file:
                schemas.append(file.schema_arrow)
                groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
                self._groups.append([group.num_rows for group in groups])
                for group in (group for group in groups if group.num_rows > 0):
                    self._measure(group, file.schema_arrow.names)
            if not schemas[-1].equals(schemas[0]):
                raise InputError(f"in {self.name}, {printable(part)} has other columns than {printable(parts[0])}.")
        self._count(sum(map(sum, self._groups)))
        if len(set(schemas[0].names)) < len(schemas[0].names):
            raise InputError(f"{self.name} has two columns of one name. Keep one.")
        self.columns = {field.name: self._column(field) for field in schemas[0]}
        self.class_names = _class_names(schemas[0].metadata or {})

    def _measure(self, group: Any, names: list[str]) -> None:
        for chunk in map(group.column, range(group.num_columns)):
            path = chunk.path_in_schema
            key = path if path in names else next((one for one in names if path.startswith(f"{one}.")), path)
            # Runs of one value take no room in the file, so the values are counted too.
            size = max(chunk.total_uncompressed_size, chunk.num_values)
            self.files.hold(f"the number of elements in a row of {self.name}", chunk.num_values // group.num_rows)
            self.files.unpack(self.name, size, chunk.total_compressed_size)
            self._row_bytes[key] = max(self._row_bytes.get(key, 1), size // group.num_rows)

    def _column(self, field: Any) -> Column:
        kind = getattr(field.type, "storage_type", field.type)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
            return Column("number")
        cells = next(self._cells(np.arange(min(self.size, 8)), [field.name], iter([8])))[field.name]
        if _is_list(kind):
            is_even = isinstance(cells, np.ndarray)
            return Column("array", cells.dtype.name, cells.shape[1:]) if is_even else Column("array")  # type: ignore[union-attr]
        return column_of(field.name, cells)

    def read(self, places: Array, columns: Sequence[str], steps: Iterator[int]) -> Chunks:
        for chunk in self._cells(places, columns, steps):
            for key in (key for key in columns if self.columns[key].kind == "picture"):
                chunk[key] = [self._picture(cell) for cell in chunk[key]]
            yield chunk

    def _cells(self, places: Array, columns: Sequence[str], steps: Iterator[int]) -> Chunks:
        batches, waiting = self._batches(places, list(columns)), list[Any]()
        for stretch in stretches(places, steps):
            while sum(map(len, waiting)) < len(stretch):
                if (batch := next(batches, None)) is None:
                    raise InputError(f"{self.name} has fewer rows than it says. Write or download it again.")
                waiting.append(batch)
            with self._parsing(self.name):
                table = pa.Table.from_batches(waiting)
                waiting, table = table.slice(len(stretch)).to_batches(), table.slice(0, len(stretch))
                chunk = {key: _values(table[key].combine_chunks()) for key in columns}
            yield chunk

    def _batches(self, places: Array, columns: list[str]) -> Iterator[Any]:
        """The rows at these places. Groups that have none of them are not read."""
        rows = min(4096, max(1, _BATCH_BYTES // sum(self._row_bytes.get(key, 1) for key in columns)))
        end = 0
        for part, groups in zip(self._parts, self._groups, strict=True):
            with self._opened(part) as file:
                for number, count in enumerate(groups):
                    start, end = end, end + count
                    wanted = places[slice(*np.searchsorted(places, (start, end)))]
                    batches = file.iter_batches(rows, [number], columns, use_threads=False) if len(wanted) else ()
                    for batch in batches:
                        taken, wanted = np.split(wanted, [np.searchsorted(wanted, start + len(batch))])
                        yield batch if len(taken) == len(batch) else batch.take(taken - start)
                        start += len(batch)
                        if not len(wanted):
                            break

    @contextmanager
    def _opened(self, part: str) -> Iterator[Any]:
        with reading(part), self.files.open(part, seekable=True) as file, self._parsing(part):
            # Without a buffer of its own, it reads the whole of a group's column at once.
            yield pq.ParquetFile(file, buffer_size=2**18, pre_buffer=False)

    @contextmanager
    def _parsing(self, part: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
            reason = printable(str(error).strip().rstrip("."))
            raise InputError(f"{printable(part)} is not readable Parquet: {reason}. Download it again.") from None


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _values(column: Any) -> Sequence[Any] | Array:
    """One array for numbers that are all there and all of one shape, and else Python's objects."""
    shape = tuple(getattr(column.type, "shape", ()))
    flat = column = getattr(column, "storage", column)
    sizes = [len(column)]
    while _is_list(flat.type) and not flat.null_count and len(flat):
        least, most = (one.as_py() for one in pc.min_max(pc.list_value_length(flat)).values())
        if least != most:
            break
        flat = flat.flatten()
        sizes.append(most)
    if flat.null_count or not (pa.types.is_integer(flat.type) or pa.types.is_floating(flat.type)):
        return list(column.to_pylist())
    values: Array = flat.to_numpy(zero_copy_only=False)
    return values.reshape((len(column), *shape) if shape and math.prod(shape) == sizes[-1] else sizes)


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, Sequence[str]]:
    """The names of each ClassLabel column, which Hugging Face keeps in the schema."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        named = {key: one for key, one in features.items() if isinstance(one, dict) and one.get("names")}
        return {key: [printable(str(name)) for name in one["names"]] for key, one in named.items()}
    return {}
