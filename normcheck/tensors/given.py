"""The user's inputs and expected outputs, checked against the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from normcheck.errors import InputError, quoted, suggest
from normcheck.formats.base import Format, ModelInfo
from normcheck.schema.spec import JobSpec, Locate
from normcheck.signature import COMPARABLE, Array, TensorInfo, Tensors
from normcheck.tensors import image
from normcheck.tensors.read import position_in_name
from normcheck.tensors.sets import EVERY_TENSOR, SetReader, Unshaped

_AS_DATA_SET = "save the samples in one .npz, with any labels under 'label', and give that as --dataset"


def given_inputs(
    spec: JobSpec, model_format: Format, model: ModelInfo, locate: Locate, traced: Sequence[str] = ()
) -> tuple[list[Tensors], list[tuple[str, ...]]]:
    """The user's sets of inputs, each of which may lack some, and the names of each set's files."""
    inputs = {info.name: info for info in model.signature.inputs}
    outputs = {info.name for info in model.signature.outputs}
    for name in spec.layouts.keys() - {*inputs, *outputs, *spec.outputs, EVERY_TENSOR}:
        raise InputError(f"--layout names no tensor {name!r}: {suggest(name, [*inputs, *outputs])}")
    may_have_pictures = spec.dataset or any(file.suffix in image.SUFFIXES for file in spec.inputs)
    if spec.image.changes_pixels and not may_have_pictures:
        raise InputError("the --image flags are for pictures, and --inputs names none.")
    defaults = {name: shape for name, shape in model.default_shapes.items() if name not in spec.shapes}
    known = {name: TensorInfo(name) for name in traced} | inputs
    reader = SetReader(spec, locate, "inputs", known, list(inputs), model_format.usual_layout, defaults, traced)
    sets = reader.read() or ([{}] if spec.zero_missing else [])
    generates = not spec.zero_missing and any(inputs.keys() - tensors.keys() for tensors in sets)
    if sets and spec.ranges and not generates:
        raise InputError("--range is for generated inputs, and this job has its own. Leave one of them out.")
    for number, tensors in enumerate(sets):
        where = f" of set {number}" if len(sets) > 1 else ""
        # One file may hold both the inputs and the outputs.
        for name in tensors.keys() - known.keys() - outputs:
            raise InputError(f"the model has no input {name!r}: {suggest(name, inputs)}")
        for name in (name for name in inputs if name in tensors):
            _check_input(f"input {name!r}{where}", TensorInfo.of(name, tensors[name]), inputs[name].as_held(), spec)
        if not spec.zero_missing and inputs and inputs.keys().isdisjoint(tensors):
            raise InputError(f"--inputs{where} has only outputs, and no input {quoted(inputs)}.")
        # A set that lacks what another has was most likely misnamed. And stored outputs belong to particular inputs.
        needed = inputs.keys() - model.unused_inputs if spec.expected else {name for one in sets for name in one}
        if not spec.zero_missing and (absent := [name for name in inputs if name in needed and name not in tensors]):
            reason = "--expected needs all of them" if spec.expected else "another set has it"
            raise InputError(f"input {quoted(absent)}{where} is not given, and {reason}. Add it, or --zero-missing.")
    if sets and not (spec.zero_missing or generates) and (other := spec.shapes.keys() - inputs.keys()):
        raise InputError(f"--shape {quoted(other)} is for generated inputs, and this job has its own.")
    return [{name: tensors[name] for name in inputs if name in tensors} for tensors in sets], reader.files


def _check_input(what: str, got: TensorInfo, wanted: TensorInfo, spec: JobSpec) -> None:
    if not got.fits(wanted):
        fix = "Save it in that shape." if got.dtype_fits(wanted) else f"Save it as {wanted.dtype}."
        shape = got.shape or ()
        if shape and wanted.shape and replace(got, shape=(wanted.shape[0], *shape[1:])).fits(wanted):
            fix = f"To run them all, {_AS_DATA_SET}."
        for layout, axes in (("NHWC", (0, 3, 1, 2)), ("NCHW", (0, 2, 3, 1))):
            if len(shape) == 4 and replace(got, shape=tuple(shape[axis] for axis in axes)).fits(wanted):
                fix = "Check --layout." if spec.layouts else f"If it is {layout}, add --layout {layout}."
        raise InputError(f"{what}: got {got}, the model takes {wanted}. {fix}")
    if got.name in spec.shapes and tuple(spec.shapes[got.name]) != got.shape:
        raise InputError(f"{what} is {got}, which --shape cannot change. Leave it out.")


def _are_labels(expected: Array, output: TensorInfo) -> bool:
    classes = output.shape[1] if output.shape and len(output.shape) == 2 else None
    if not (isinstance(classes, int) and classes > 1 and "float" in (output.dtype or "") and expected.size):
        return False
    is_column = expected.ndim < 2 or expected.shape[1:] == (1,)
    # One row of scores may have been saved without its batch.
    is_one_row = expected.shape == (classes,) and output.shape is not None and output.shape[0] == 1
    return (
        expected.dtype.kind in "iu" and is_column and not is_one_row and 0 <= expected.min() <= expected.max() < classes
    )


def stored_outputs(
    spec: JobSpec, model_format: Format, model: ModelInfo, outputs: Mapping[str, TensorInfo], locate: Locate
) -> tuple[list[Tensors], dict[str, Unshaped]]:
    final = {info.name: info for info in model.signature.outputs}
    known = {**final, **outputs}
    # ONNX's test folders number the model's own outputs, whatever --output selects.
    in_folder = all("/" in file.filename and position_in_name(file) is not None for file in spec.expected)
    if pictures := [file.filename for file in spec.expected if file.suffix in image.SUFFIXES]:
        raise InputError(f"{pictures[0]} is a picture, which is too coarse for an expected output. Save it as .npy.")
    ordered = list(final if in_folder else outputs)
    # A saved tuple has all that the model returns, whichever of that --output selects.
    returned = list(final) if outputs.keys() <= final.keys() else []
    reader = SetReader(spec, locate, "expected", known, ordered, model_format.usual_layout, returned=returned)
    not_asked = {*final, *model.input_names} - outputs.keys()
    sets = []
    for tensors in reader.read():
        if known.keys().isdisjoint(tensors):
            name = next(iter(tensors))
            if name in model.inner:
                raise InputError(f"{name!r} is an inner tensor. Add --output {name} to compare it.")
            raise InputError(f"--expected: the model has no output {name!r}: {suggest(name, outputs)}")
        for name, array in tensors.items():
            if (dtype := TensorInfo.of(name, array).dtype) not in COMPARABLE:
                raise InputError(f"expected output {name!r} is {dtype}, which cannot be compared.")
            if name in final and _are_labels(array, final[name]):
                raise InputError(
                    f"--expected has one class for each row of {name!r}, which is {final[name]}. To measure accuracy, "
                    f"{_AS_DATA_SET}. If they are the original's outputs, the model has lost its ArgMax."
                )
        absent = [name for name in outputs if name not in tensors and name in final]
        if absent and not (spec.reference or spec.reference_model):
            raise InputError(
                f"--expected has nothing for output {quoted(absent)}. Add it, name a --reference that gives it, "
                "or choose the outputs to compare with --output."
            )
        if spec.outputs and not in_folder:
            for name in tensors.keys() - known.keys() - not_asked - model.inner.keys():
                raise InputError(f"--expected: the model has no tensor {name!r}: {suggest(name, outputs)}")
            if outputs.keys().isdisjoint(tensors):
                raise InputError(
                    f"--expected has nothing for {quoted(outputs)}, which --output selects. Leave one out."
                )
        kept = outputs.keys() if spec.outputs else tensors.keys() - not_asked
        sets.append({name: array for name, array in tensors.items() if name in kept})
    return sets if any(sets) else [], reader.unshaped
