"""The check `signature`, which compares the views of a model: the file's, the runtime's, and the declared one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from normcheck.formats.base import ModelInfo
from normcheck.judge.sizes import broken_sizes
from normcheck.records.expectation import Expectation
from normcheck.records.trace import Trace
from normcheck.schema.options import Declared
from normcheck.schema.results import Check
from normcheck.signature import Signature, TensorInfo


def check_signature(expectation: Expectation, trace: Trace) -> tuple[Check, list[str]]:
    """The check of a runtime's view and of its outputs' sizes, and warnings of what the file declares wrongly."""
    assert trace.signature
    seen, loose = trace.signature, trace.target.loose_tensors
    # Files often declare their outputs' shapes wrongly. Where the expected output says so, it is no fault here.
    first, outputs = expectation.samples[0], expectation.outputs
    stale = {
        name: replace(info, shape=None)
        for name, info in outputs.items()
        if name in first.outputs
        and name not in first.unshaped
        and not TensorInfo(name, shape=info.shape).fits(TensorInfo.of(name, first.outputs[name]), loose=True)
    }
    in_file = ModelInfo(expectation.signature, unused_inputs=expectation.unused_inputs)
    views = signature_problems(in_file, outputs | stale, expectation.declared, seen, loose)
    problems = dict.fromkeys([*views, *broken_sizes(expectation, trace)])
    warnings = [f"The file declares {name!r} as {outputs[name]}, unlike its expected output." for name in stale]
    return Check(name="signature", passed=not problems, message="; ".join(problems) or None), warnings


def signature_problems(
    model: ModelInfo, outputs: Mapping[str, TensorInfo], wanted: Declared, seen: Signature, loose: bool
) -> Iterator[str]:
    """Where a runtime's view differs from the file's, with these outputs, and where either differs from the job's."""
    in_file = model.signature
    yield from _compare("input", in_file.inputs, seen.inputs, "the file", loose, model.unused_inputs)
    # Outputs that are not compared may be there or not.
    others = {info.name for info in in_file.outputs} - outputs.keys()
    asked = [info for info in seen.outputs if info.name not in others]
    yield from _compare("output", list(outputs.values()), asked, "the file", loose, frozenset())
    yield from declared_problems(wanted, in_file)
    for side, declared, found in (
        ("input", wanted.inputs, seen.inputs),
        ("output", wanted.outputs, seen.outputs),
    ):
        names = {info.name for info in declared} & {info.name for info in found}
        ours, theirs = ([info for info in infos if info.name in names] for infos in (declared, found))
        yield from _compare(side, ours, theirs, "the job", loose, frozenset())


def declared_problems(declared: Declared, in_file: Signature) -> Iterator[str]:
    """Where a model differs from what the job declares. A side that it declares at all, it declares whole."""
    for side, wanted, found in (
        ("input", declared.inputs, in_file.inputs),
        ("output", declared.outputs, in_file.outputs),
    ):
        by_name = {info.name: info for info in found}
        for info in wanted:
            theirs = by_name.pop(info.name, None)
            if theirs is None:
                yield f"the declared {side} {info.name!r} is not in the model"
            elif not info.fits(theirs) or _frozen(info, theirs):
                yield f"{side} {info.name!r} is {theirs.with_layout()} in the model and {info.with_layout()} in the job"
        for name in by_name if wanted else ():
            yield f"{side} {name!r} is in the model and not declared"


def _compare(
    side: str,
    wanted: Sequence[TensorInfo],
    found: Sequence[TensorInfo],
    source: str,
    loose: bool,
    optional: frozenset[str],
) -> Iterator[str]:
    by_name = {info.name: info for info in found}
    for info in wanted:
        theirs = by_name.pop(info.name, None)
        if theirs is None:
            if info.name not in optional:
                yield f"{side} {info.name!r} is missing"
        # How a runtime packs a tensor inside is its own affair: adapters give it in the file's layout.
        elif not replace(info, layout=None).fits(theirs, loose=loose):
            yield f"{side} {info.name!r} is {theirs} in the runtime and {info} in {source}"
    for name in by_name:
        yield f"{side} {name!r} is not in {source}"


def _frozen(declared: TensorInfo, found: TensorInfo) -> bool:
    """Whether a size that is declared by name, and so must be free to change, is fixed. `?` accepts anything."""
    pairs = zip(declared.shape or (), found.shape or (), strict=False)
    return any(isinstance(mine, str) and isinstance(theirs, int) for mine, theirs in pairs)
