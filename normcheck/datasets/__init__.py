"""Data sets: samples with labels, streamed from the files in which people keep them, and batched to fit a model.

The readers are imported where they are used, so that a job with no data set does not wait for them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from normcheck.datasets.base import DataSet, Feed
from normcheck.formats.base import ModelInfo
from normcheck.schema.spec import JobSpec, Locate

if TYPE_CHECKING:
    from normcheck.datasets.source import Source

# For a language model, a file with one of these suffixes has a text on each line.
PLAIN_TEXT = (".txt", ".raw", ".md")
_HOLD: ContextVar[Callable[[str, int], None] | None] = ContextVar("hold", default=None)


def open_dataset(spec: JobSpec, locate: Locate, *, own_files: bool = False) -> DataSet:
    """The job's data set, with its `--limit` and its order of classes. Bad input raises `InputError`.

    Only with `own_files`, on the machine of the user who named it, may a data set refer to files outside itself.
    """
    from normcheck.datasets.classes import read_classes
    from normcheck.datasets.samples import Samples

    listed = read_classes(spec.classes.filename, locate(spec.classes)) if spec.classes else None
    whole = Samples.of(open_table(spec, locate, own_files=own_files), spec.metrics, listed)
    return whole.subset(spec.limit, spec.seed) if spec.limit else whole


def open_table(spec: JobSpec, locate: Locate, *, own_files: bool = False) -> "Source":
    """The job's data set as it is stored, with no meaning given to its columns."""
    from normcheck.datasets.sources import open_source

    assert spec.dataset
    return open_source(locate(spec.dataset), spec.dataset.filename, own_files=own_files, hold=_HOLD.get())


def open_feed(
    dataset: DataSet, spec: JobSpec, locate: Locate, model: ModelInfo, layout: str, aliases: Mapping[str, str]
) -> Feed:
    """Fit a data set to a model's inputs, or raise `InputError`.

    `layout` is how the model's format usually holds pictures. `aliases` has another name for some of its inputs.
    """
    from normcheck.datasets.feed import ModelFeed
    from normcheck.datasets.samples import Samples

    assert isinstance(dataset, Samples)
    return ModelFeed(dataset, spec, locate, model, layout, aliases)


@contextmanager
def held_to(hold: Callable[[str, int], None]) -> Iterator[None]:
    """Have the data sets that this block opens tell `hold` what they will unpack, and how much. It may raise."""
    token = _HOLD.set(hold)
    try:
        yield
    finally:
        _HOLD.reset(token)
