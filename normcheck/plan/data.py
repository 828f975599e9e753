"""A job's data set in its plan: how each model takes it, and which samples check the device."""

from collections.abc import Mapping
from itertools import islice

from normcheck.datasets import open_feed
from normcheck.datasets.base import DataSet, Feed
from normcheck.errors import InputError
from normcheck.plan.model import Model
from normcheck.schema.spec import JobSpec, Locate
from normcheck.signature import Tensors

# The device is checked on this many calls, out of a sample that is large enough to have readable ones.
_CHECKED_CALLS, _SPARE = 4, 4


def feed_for(
    dataset: DataSet, spec: JobSpec, locate: Locate, model: Model, aliases: Mapping[str, str] | None = None
) -> Feed:
    return open_feed(dataset, spec, locate, model.info, model.format.usual_layout, aliases or {})


def one_by_one(spec: JobSpec, model: Model) -> JobSpec:
    """The job with one sample to a call, unless it or the model sets a batch."""
    is_open = model.info.signature.batch_size is None and not (spec.batch or spec.shapes)
    return spec.model_copy(update={"batch": 1}) if is_open else spec


def checked_sets(
    dataset: DataSet, spec: JobSpec, locate: Locate, model: Model
) -> tuple[list[Tensors], list[tuple[str, ...]]]:
    """A few calls' inputs from across the data set, with the names of their samples.

    The first is timed. So an open batch is 1 here, as for generated inputs, unless the job sets it.
    """
    single = one_by_one(spec, model)
    size = _CHECKED_CALLS * feed_for(dataset, single, locate, model).batch_size
    reasons: list[str] = []
    for few in (dataset.subset(size, spec.seed), dataset.subset(size * _SPARE, spec.seed), dataset):
        sets, names = [], []
        for batch in islice(feed_for(few, single, locate, model).batches(), _CHECKED_CALLS):
            reasons += batch.unreadable.values()
            if batch.items:
                sets.append(model.in_file_order(batch.inputs))
                names.append(tuple(few.sample_name(item.index) for item in batch.items))
        if sets:
            return sets, names
    raise InputError(f"no sample of {dataset.name} can be read. {reasons[0] if reasons else 'It is empty.'}")
