"""Compare the views of a model's signature: the file's, the runtime's, and the one that the job declares."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from normcheck.plan import Plan
from normcheck.schema.spec import Declared
from normcheck.signature import Signature, TensorInfo, Tensors


def completed(seen: Signature, inputs: Tensors, outputs: Tensors, in_file: Signature) -> Signature:
    """Where the runtime says nothing of a tensor, what it really took or gave."""
    layouts = {info.name: info.layout for info in (*in_file.inputs, *in_file.outputs)}

    def complete(info: TensorInfo, tensors: Tensors) -> TensorInfo:
        real = TensorInfo.of(info.name, tensors[info.name]) if info.name in tensors else info
        shape = real.shape if info.shape is None else info.shape
        return TensorInfo(info.name, info.dtype or real.dtype, shape, info.layout or layouts.get(info.name))

    return Signature(
        tuple(complete(info, inputs) for info in seen.inputs), tuple(complete(info, outputs) for info in seen.outputs)
    )


def runtime_problems(plan: Plan, seen: Signature, *, loose: bool) -> Iterator[str]:
    model = plan.model
    yield from _compare("input", model.signature.inputs, seen.inputs, "the file", loose, model.unused_inputs)
    # Outputs that are not compared may be there or not.
    others = {info.name for info in model.signature.outputs} - plan.outputs.keys()
    asked = [info for info in seen.outputs if info.name not in others]
    yield from _compare("output", list(plan.outputs.values()), asked, "the file", loose, frozenset())
    yield from declared_problems(plan.spec.declared, model.signature)
    for side, declared, found in (
        ("input", plan.spec.declared.inputs, seen.inputs),
        ("output", plan.spec.declared.outputs, seen.outputs),
    ):
        names = {info.name for info in declared} & {info.name for info in found}
        ours, theirs = ([info for info in infos if info.name in names] for infos in (declared, found))
        yield from _compare(side, ours, theirs, "the job", loose, frozenset())


def declared_problems(declared: Declared, in_file: Signature) -> Iterator[str]:
    """A side that the job declares at all, it declares whole."""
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
    """A named size must be free to change. `?` accepts anything."""
    pairs = zip(declared.shape or (), found.shape or (), strict=False)
    return any(isinstance(mine, str) and isinstance(theirs, int) for mine, theirs in pairs)
