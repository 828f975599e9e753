"""Data sets: samples with labels, streamed from the files in which people keep them, and batched to fit a model."""

from collections.abc import Mapping

from normcheck.datasets.base import DataSet, Feed
from normcheck.formats.base import ModelInfo
from normcheck.schema.spec import JobSpec, Locate


def open_dataset(spec: JobSpec, locate: Locate, *, own_files: bool = False) -> DataSet:
    """The job's data set, with its `--limit` and its order of classes. Bad input raises `InputError`.

    Only with `own_files`, on the machine of the user who named it, may a data set refer to files outside itself.
    """
    raise NotImplementedError


def open_feed(
    dataset: DataSet, spec: JobSpec, locate: Locate, model: ModelInfo, layout: str, aliases: Mapping[str, str]
) -> Feed:
    """Fit a data set to a model's inputs, or raise `InputError`.

    `layout` is how the model's format usually holds pictures. `aliases` gives other names of its inputs.
    """
    raise NotImplementedError
