"""The rules: how one output is judged against the expected one."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from normcheck.formats.narrowing import NARROW_TYPES
from normcheck.records.floor import SIMPLE_LIMITS, Floor, masks_in
from normcheck.runtimes.values import structure_difference
from normcheck.schema.results import Element, ErrorBin, OutputResult, WorstElement
from normcheck.schema.targets import coarsest
from normcheck.signature import Array, TensorInfo
from normcheck.tensors.norms import Difference, measure, top_agreement

# The limits that bound how far an output may be off. The others look only at its direction or its order.
SIZE_LIMITS = frozenset(["l1", "linf", "rel_max", "rtol", "atol"])
_MOST_ELEMENTS = 2**18
_LOWEST, _HIGHEST = -45, 38


def judge_output(
    info: TensorInfo,
    input_set: str,
    got: Array | None,
    expected: Array,
    limits: Mapping[str, float],
    precision: str,
    *,
    floor: Floor | None = None,
    loose: bool = False,
) -> OutputResult:
    """The norms of one output's error, and whether it passes.

    `info` has the dtype that the output must have. With no `limits`, the `floor` sets them, or else `precision`.
    `loose` forgives another dtype, and axes of size 1. The rule still goes by the dtype in `info`.
    """
    result = OutputResult(name=info.name, input_set=input_set, passed=False)
    if got is None:
        result.message = "is missing"
        return result
    found, wanted = TensorInfo.of(info.name, got), TensorInfo.of(info.name, expected)
    if loose and got.squeeze().shape == expected.squeeze().shape:
        got = got.reshape(expected.shape)
    if difference := structure_difference(got, expected):
        result.message = f"has {difference[0]}, expected {difference[1]}"
    elif got.shape != expected.shape:
        result.message = f"has shape {list(got.shape)}, expected {list(expected.shape)}"
    elif not (loose or found.dtype_fits(info.as_held())):
        result.message = f"is {found.dtype}, expected {info.dtype}"
    elif "str" in (found.dtype, wanted.dtype):
        wrong = int(np.count_nonzero(got != expected)) if found.dtype == wanted.dtype else got.size
        least = limits.get("equal", 1)
        result.rule, result.limits = ("explicit", {"equal": least}) if least < 1 else ("exact", {})
        if got.size:
            result.passed = (got.size - wrong) / got.size >= least
            result.message = None if result.passed else f"differs in {wrong} of {got.size} strings"
        else:
            result.passed, result.message = None, "is empty"
    else:
        if limits:
            result.rule, result.limits = "explicit", dict(limits)
        elif floor:
            result.rule, result.floor_rms, result.floor_linf = "floor", floor.rms, floor.linf
            result.limits = {
                "floors": floor.allowed,
                "rms": floor.allowed * floor.rms,
                "linf": floor.allowed * floor.linf,
            }
        elif "float" in (dtype := info.dtype or got.dtype.name):
            precision = coarsest(precision, NARROW_TYPES.get(dtype, "f32"))
            result.rule, result.limits = "default", dict(SIMPLE_LIMITS[precision])
            if not expected.any():  # relative limits would be 0
                result.limits = {"linf": SIMPLE_LIMITS["f32"]["l2_rel"]}
        else:
            result.rule, result.limits = "exact", {"linf": 0}
        _compare(result, got, expected, floor if result.rule == "floor" else None, precision)
    return result


def _compare(result: OutputResult, got: Array, expected: Array, floor: Floor | None, precision: str) -> None:
    limits = result.limits
    elementwise = "rtol" in limits or "atol" in limits
    masks = masks_in(expected, floor.precision if floor else precision) if result.rule in ("floor", "default") else None
    tolerance = (limits.get("rtol", 0), limits.get("atol", 0)) if elementwise else None
    difference = measure(got, expected, tolerance, masks=masks)
    result.nonfinite_mismatches = difference.nonfinite_mismatches
    if difference.compared:
        for norm in ("l1", "linf", "l2_rel", "cosine", "max_expected"):
            value = getattr(difference, norm)
            setattr(result, norm, value if value is not None and math.isfinite(value) else None)
        result.top1_agreement = top_agreement(got, expected) if expected.dtype.kind == "f" else None
        if "top_k" in limits or "agreement" in limits:
            k = int(limits.get("top_k", 1))
            result.top_k_agreement = top_agreement(got, expected, k) if expected.size > 1 else None
        if floor and floor.rms and floor.linf:
            if difference.expected_rms:
                limits["l2_rel"] = limits["rms"] / difference.expected_rms
            multiple = floor.multiple(difference, got, expected, masks)
            result.floors = multiple if math.isfinite(multiple) else None
    if difference.worst is not None:
        index = np.unravel_index(difference.worst, got.shape)
        result.worst = WorstElement(
            index=[int(i) for i in index], got=_element(got[index]), expected=_element(expected[index])
        )
    breaches = list(_breaches(difference, result))
    if "equal" in limits and got.size and (share := np.count_nonzero(got == expected) / got.size) < limits["equal"]:
        breaches.append(f"agreement {share:.3g} (at least {limits['equal']:.3g} is needed)")
    if breaches:
        result.message = "has " + " and ".join(breaches)
    elif not difference.compared:
        result.passed, result.message = None, "has no finite value to compare" if got.size else "is empty"
    elif _has_few_finite(expected, difference.compared):
        result.passed, result.message = None, f"has only {difference.compared:,} of {got.size:,} values finite"
    else:
        result.passed = True


def _has_few_finite(expected: Array, finite: int) -> bool:
    """Whether too little of an output is left to compare. Minus infinity is a mask's value, and may fill most of it."""
    if 4 * finite >= expected.size:
        return False
    unmasked = expected.size - int(np.count_nonzero(np.isneginf(expected)))
    return 4 * finite < unmasked or (finite < 8 and 100 * finite < expected.size)


def _breaches(difference: Difference, result: OutputResult) -> Iterator[str]:
    limits = result.limits
    if difference.nonfinite_mismatches:
        count = difference.nonfinite_mismatches
        yield f"{count} {'element' if count == 1 else 'elements'} where NaN or infinity does not match"
    if result.floors is not None:
        if result.floors > limits["floors"]:
            size = f"{result.floors:,.0f}" if result.floors >= 100 else f"{result.floors:.1f}"
            yield f"linf {difference.linf:.3g}, an error of {size} rounding floors (limit {limits['floors']:g})"
        return
    if "cosine" in limits and difference.linf and not (difference.cosine or 0) >= limits["cosine"]:
        yield f"cosine {difference.cosine or 0:.6g} (at least {limits['cosine']:g} is needed)"
    if difference.compared and ("top_k" in limits or "agreement" in limits):
        k, least = int(limits.get("top_k", 1)), limits.get("agreement", 1)
        if result.top_k_agreement is None:
            yield f"a single value, so no top {k}: set --top-k for other outputs by name"
        elif result.top_k_agreement < least:
            yield f"top-{k} agreement {result.top_k_agreement:.3g} (at least {least:g} is needed)"
    for norm in ("l1", "linf", "l2_rel", "rms"):
        if norm in limits and not (value := getattr(difference, norm)) <= limits[norm]:
            yield f"{norm} {value:.3g} (limit {limits[norm]:.3g})"
    if "rel_max" in limits and not difference.linf <= (limit := limits["rel_max"] * difference.max_expected):
        yield f"linf {difference.linf:.3g} (limit {limit:.3g}, {limits['rel_max']:g} of the largest value)"
    if difference.outside:
        yield (
            f"{difference.outside} of {difference.compared} elements outside "
            f"rtol {limits.get('rtol', 0):g}, atol {limits.get('atol', 0):g}"
        )


def _element(value: Any) -> Element:
    if not isinstance(value, np.floating):
        return int(value)
    if math.isnan(value):
        return "nan"
    return float(value) if math.isfinite(value) else "inf" if value > 0 else "-inf"


def histogram(got: Array, expected: Array) -> list[ErrorBin]:
    """How the finite errors spread over powers of ten, with no empty bin. A large output is sampled evenly."""
    step = -(-expected.size // _MOST_ELEMENTS) or 1
    # A step that shares a factor with an axis would meet only some of its positions.
    while math.gcd(step, expected.size or 1) > 1:
        step += 1
    with np.errstate(all="ignore"):
        distance = np.abs(got.reshape(-1)[::step].astype(np.float64) - expected.reshape(-1)[::step])
    distance = distance[np.isfinite(distance)]
    powers, counts = np.unique(np.ceil(np.log10(distance[distance > 0])).clip(_LOWEST, _HIGHEST), return_counts=True)
    exact = distance.size - int(counts.sum())
    bins = [ErrorBin(up_to=float(f"1e{power:.0f}"), count=n) for power, n in zip(powers, counts.tolist(), strict=True)]
    return [ErrorBin(up_to=0, count=exact), *bins] if exact else bins
