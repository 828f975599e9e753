"""The files that stand for the Python objects which `verify` takes: tensors, programs and live modules."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper

from normcheck.engine.arguments import by_name, is_path, split, takes
from normcheck.engine.planning import plan_within_limits
from normcheck.errors import InputError
from normcheck.plan.model import ModelReader
from normcheck.plan.request import JobRequest, Source
from normcheck.signature import Signature


@contextmanager
def request_with(
    request: Callable[..., JobRequest], originals: Any, inputs: Any, expected: Any, folder: Path
) -> Iterator[JobRequest]:
    """Complete a request with these arguments of `verify`. It is valid until the block ends."""
    files, forward = _originals(originals, folder)
    if (without_tensors := request(reference_model=files)).spec.decodes and forward:
        raise InputError("a live module cannot generate. Give an export of it as reference_model: ONNX, or a program.")
    model, *others = _signatures(without_tensors)
    names, known = [info.name for info in others[-1].inputs] if others else [], [info.name for info in model.inputs]
    count = len(model.outputs)
    answers = split(expected, "expected", count, count.__ge__, [info.name for info in model.outputs])
    answers = [one if is_path(one) else by_name(one, "expected", model.outputs) for one in answers]
    request = partial(request, expected=_as_paths(answers, folder / "expected"))
    if forward is None:
        sets = split(inputs, "inputs", len(known), max(len(known), len(names)).__ge__, [*known, *names])
        sets = [one if is_path(one) else by_name(one, "inputs", model.inputs, names) for one in sets]
        yield request(reference_model=files, inputs=_as_paths(sets, folder / "inputs"))
        return
    from normcheck.engine.live import Original

    with ExitStack() as stack:
        original = Original(forward, model, request().spec.timeout)
        parameters = original.parameters
        sets = split(inputs, "inputs", len(known), partial(takes, parameters), [*known, *parameters.parameters])
        request = partial(request, inputs=_as_paths(original.take(sets), folder / "inputs"))
        alone = request(expected=())
        spec = alone.spec.model_copy(update={"reference": None, "base": None, "sweep": []})
        plan = plan_within_limits(spec, alone.locate)
        yield request(reference_model=[*files, stack.enter_context(original.file(plan, folder))])


def _originals(given: Any, folder: Path) -> tuple[list[Source], Callable[..., Any] | None]:
    """The originals that are files, and the last one if it is live."""
    originals = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    torch, files = sys.modules.get("torch"), []
    for number, one in enumerate(originals, 1):
        if is_path(one):
            files.append(one)
        elif torch and isinstance(one, torch.export.ExportedProgram):
            files.append(folder / str(number) / "exported.pt2")
            files[-1].parent.mkdir()
            torch.export.save(one, files[-1])
        elif not (torch and callable(one)) or isinstance(one, type):
            kind = f"the class {one.__name__}" if isinstance(one, type) else f"a {type(one).__name__}"
            raise InputError(f"reference_model takes a path, or a PyTorch module, function or program; not {kind}.")
        elif number < len(originals):
            raise InputError("a live module must be the last of reference_model: the list starts nearest the model.")
        else:
            return files, one
    return files, None


def _signatures(request: JobRequest) -> list[Signature]:
    """Those of the model, with the outputs that are compared, and of its originals."""
    spec, reader = request.spec, ModelReader(request.locate, {})
    model = reader.read(spec, spec.model, spec.config, spec.external_data)
    outputs = model.info.signature.outputs if model.info.opaque else model.returning(spec.outputs).outputs.values()
    originals = (reader.read(spec, one.model, one.config, one.external_data) for one in spec.originals)
    return [Signature(model.info.signature.inputs, tuple(outputs)), *(one.info.signature for one in originals)]


def _as_paths(sets: Sequence[Source | Mapping[str, Any]], stem: Path) -> list[Source]:
    paths: list[Source] = []
    for number, source in enumerate(sets):
        if isinstance(source, Mapping):
            for place, (name, value) in enumerate(source.items()):
                paths.append(f"{name}={_saved(value, stem.with_name(f'{stem.name}_{number}_{place}'))}")
        else:
            paths.append(source)
    return paths


def _saved(value: Any, stem: Path) -> Path:
    """Write an array as `.npy`. A list of maps, or of arrays that differ in shape, is one of ONNX's sequences."""
    items = value if isinstance(value, list) else []
    are_maps = items and all(isinstance(item, Mapping) for item in items)
    if are_maps or (all(isinstance(item, np.ndarray) for item in items) and len({item.shape for item in items}) > 1):
        items = [{key: np.asarray(x) for key, x in item.items()} for item in items] if are_maps else items
        stem.with_suffix(".pb").write_bytes(numpy_helper.from_list(items).SerializeToString())
        return stem.with_suffix(".pb")
    array = np.asarray(value)
    np.save(stem.with_suffix(".npy"), array.astype(str) if array.dtype == object else array)
    return stem.with_suffix(".npy")
