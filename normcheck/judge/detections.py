"""A detector's boxes are a set. So a target's rows are put in the order of the expected ones that they overlap."""

import re
from dataclasses import replace

import numpy as np

from normcheck.metrics.boxes import Form, forms_of, overlaps
from normcheck.records.expectation import Expectation, Expected
from normcheck.records.trace import Trace
from normcheck.signature import Array, Tensors

# More rows than this are a grid of anchors, whose order is their meaning.
_MOST_ROWS = 2000


def with_boxes_matched(trace: Trace, expectation: Expectation) -> Trace:
    """The trace with each call's detections in the expected order. Their values are judged as any others are."""
    forms = {one.label: (form, one.outputs) for one in expectation.samples if (form := _form_of(one))}
    calls = [
        replace(call, outputs=_matched(call.outputs, *forms[call.sample])) if call.sample in forms else call
        for call in trace.calls
    ]
    return replace(trace, calls=calls) if forms else trace


def in_expected_order(outputs: Tensors, sample: Expected) -> Tensors:
    """The same for one answer."""
    return _matched(outputs, form, sample.outputs) if (form := _form_of(sample)) else outputs


def _pictures(outputs: Tensors, form: Form) -> list[Tensors]:
    """Each picture's outputs, as views."""
    boxes = outputs[form.box[0]]
    if boxes.ndim < 3:
        return [outputs]
    return [
        {name: x[at, ...] for name, x in outputs.items() if x.shape[:1] == boxes.shape[:1]} for at in range(len(boxes))
    ]


def _form_of(sample: Expected) -> Form | None:
    """The form of outputs that can only be detections. Any other rows that came in another order are a fault."""
    tables = [
        x for x in sample.outputs.values() if x.ndim > 1 and 4 <= x.shape[-1] <= 7 and 1 < x.shape[-2] <= _MOST_ROWS
    ]
    if not tables:
        return None
    batch = len(tables[0]) if tables[0].ndim > 2 else 0
    parts = [{name: x[at] for name, x in sample.outputs.items() if x.shape[:1] == (batch,)} for at in range(batch)]
    is_named = bool(re.search("box|det", " ".join(sample.outputs).lower()))
    for form in forms_of(parts or [sample.outputs]):
        boxes = sample.outputs[form.box[0]]
        # One box for each picture of a batch has its place.
        is_batch = boxes.ndim == 2 and any(
            len(shape) == 4 and shape[0] == len(boxes) for shape in sample.shapes.values()
        )
        if form.kind != "grid" and not is_batch and (is_named or (form.label and form.sides == "xyxy")):
            return form
    return None


def _matched(got: Tensors, form: Form, expected: Tensors) -> Tensors:
    if any(name not in got or got[name].shape != x.shape for name, x in expected.items()):
        return got
    ordered = {name: got[name].copy() for name in expected}
    for ours, theirs in zip(_pictures(ordered, form), _pictures(expected, form), strict=True):
        with np.errstate(all="ignore"):
            order = _order(form.each_row(ours), form.each_row(theirs))
        for name, x in ours.items():
            # Masks and key points go with their boxes.
            if name != form.count and len(order) in x.shape[:2]:
                x[...] = x.take(order, x.shape.index(len(order)))
    return got | ordered


def _order(got: Array, expected: Array) -> Array:
    """For each expected row, the target's: the best pairs first, and rows that overlap nothing in their own order."""
    shared = np.nan_to_num(overlaps(expected, got))
    # One box may be found twice, with another class or another score.
    fit = shared + (expected[:, 5, None] == got[:, 5]) - np.abs(expected[:, 4, None] - got[:, 4])
    rows, columns = np.nonzero((shared > 0) | (expected[:, None, :4] == got[:, :4]).all(2))
    order, is_free = np.full(len(got), -1), np.ones(len(got), bool)
    for at in np.lexsort((rows != columns, -fit[rows, columns])):
        if order[rows[at]] < 0 and is_free[columns[at]]:
            order[rows[at]], is_free[columns[at]] = columns[at], False
    order[order < 0] = np.flatnonzero(is_free)
    return order
