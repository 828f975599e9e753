"""A reference's predictions on a data set, in a file of the cache. They are written and read a part at a time."""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from normcheck.expect.cache import CachedFile
from normcheck.sandbox.wire import joined, split
from normcheck.signature import Array

_PART_BYTES, _PART_SAMPLES = 2**23, 4096
# How each metric reads the model's answers.
Readings: TypeAlias = list[dict[str, Any]]


class Predicted(NamedTuple):
    """One sample's index, and its prediction for each metric."""

    sample: int
    predictions: Sequence[Array]


@contextmanager
def kept_predictions(
    facts: Sequence[object], predict: Callable[[], tuple[Readings, Iterable[Predicted]]]
) -> Iterator[tuple[Readings, Callable[[], Iterator[Predicted]]]]:
    """What `predict` gives, or gave for the same facts, with a call that reads the predictions from their start.

    A damaged or unwritable cache only costs time. The file stays open, so a trim cannot take it away during a run.
    Give the facts of this machine as `OfMachine`, so that other workers can use the predictions too.
    """
    kept = CachedFile(facts, ".zip")
    with ExitStack() as stack:
        if file := kept.open():
            stack.enter_context(file)
        else:
            file = stack.enter_context(tempfile.TemporaryFile())
            _write(file, *predict())
            kept.write(partial(_copy, file))
        archive = stack.enter_context(zipfile.ZipFile(file))
        yield json.loads(archive.read("readings")), lambda: _read(archive)


def _write(file: IO[bytes], readings: Readings, predicted: Iterable[Predicted]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("readings", json.dumps(readings))
        for part in _parts(predicted):
            columns = zip(*(one.predictions for one in part), strict=True)
            for array in (np.array([one.sample for one in part]), *(x for column in columns for x in joined(column))):
                member = zipfile.ZipInfo(str(len(archive.filelist)))
                # Masks shrink a hundredfold, and floats hardly.
                member.compress_type = zipfile.ZIP_STORED if array.dtype.kind == "f" else zipfile.ZIP_DEFLATED
                with archive.open(member, "w", force_zip64=True) as opened:
                    np.save(opened, array, allow_pickle=False)


def _parts(predicted: Iterable[Predicted]) -> Iterator[list[Predicted]]:
    part, size = list[Predicted](), 0
    for one in predicted:
        # A copy, or a view would keep all of its call's outputs.
        part.append(Predicted(one.sample, [np.array(x) for x in one.predictions]))
        size += sum(x.nbytes for x in part[-1].predictions)
        if size > _PART_BYTES or len(part) == _PART_SAMPLES:
            yield part
            part, size = [], 0
    if part:
        yield part


def _read(archive: zipfile.ZipFile) -> Iterator[Predicted]:
    metrics = len(json.loads(archive.read("readings")))

    def load(name: str) -> Array:
        with archive.open(name) as opened:
            return np.lib.format.read_array(opened, allow_pickle=False)

    arrays = map(load, archive.namelist()[1:])
    for samples in arrays:
        columns = [split(next(arrays), next(arrays)) for _ in range(metrics)]
        yield from map(Predicted, samples.tolist(), zip(*columns, strict=True))


def _copy(file: IO[bytes], to: IO[bytes]) -> None:
    file.seek(0)
    shutil.copyfileobj(file, to)
