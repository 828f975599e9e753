"""ONNX's node cases as folders in its test layout. The `onnx` package only has the code that makes them."""

import hashlib
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper
from onnx.backend.test import loader
from onnx.backend.test.case.test_case import TestCase
from pydantic import Field, TypeAdapter

from normcheck.cache import cache_folder
from normcheck.cache.blobs import remove_entry
from normcheck.cache.sealed import read_note, write_sealed
from normcheck.errors import InputError, suggest
from normcheck.formats import onnx as onnx_format
from normcheck.formats.onnx.noise import RANDOM_OPERATORS
from normcheck.schema.options import Limit, Limits, Options, Request, Rule
from normcheck.signature import COMPARABLE, Array

# Raise it when what is written changes.
_LAYOUT = 2
_INDEX = "index"
# ONNX's usual 1e-7 is less than one float32 rounding of the values that cancel to give a result near zero.
_LEAST_ATOL = 1e-5
# Eight roundings of each type. ONNX's usual rtol, 1e-3, is two of f16 and a quarter of one of bf16.
_COARSE = {"tf32": 2**-8, "f16": 2**-8, "bf16": 2**-5}
_EXPANDED = re.compile(r"_expanded(_ver\d+)?$")


class Settings(Request):
    """What the user may set for all cases."""

    rtol: Limit | None = None
    atol: Limit | None = None
    timeout: float = Field(default=30, gt=0, le=86400)
    processes: int | None = Field(default=None, ge=1, le=256)
    allow_fallback: bool = False
    allow_software: bool = False


@dataclass(frozen=True)
class NodeCase:
    """One of ONNX's tests of one operator."""

    name: str
    operator: str
    rtol: float
    atol: float
    random: bool
    # Of all inputs and outputs: numpy's names, or `sequence`, `optional` and the like.
    types: list[str]
    # Each output's typical magnitude, or None where it is not a float.
    scales: dict[str, float | None]
    digest: str

    def reason_to_skip(self) -> str | None:
        if self.random:
            return "the answer is random"
        if foreign := [name for name in self.types if name not in COMPARABLE]:
            return f"type {foreign[0]} cannot be compared"
        return None

    def options(self, precision: str, settings: Settings) -> Options:
        """The case's limits and checks, as the options of an ordinary job."""
        coarse = _COARSE.get(precision, 0)

        def limits(scale: float | None) -> Limits:
            if scale is None:
                return Limits(linf=0)
            return Limits(
                rtol=max(self.rtol, coarse) if settings.rtol is None else settings.rtol,
                atol=max(self.atol, _LEAST_ATOL, coarse * scale) if settings.atol is None else settings.atol,
            )

        return Options(
            rule=Rule(outputs={name: limits(scale) for name, scale in self.scales.items()}),
            # Changed inputs would have no expected outputs, and many would be invalid.
            checks=["signature", "first_run", "repeat"],
            time=0,
            timeout=settings.timeout,
            diagnose=False,
            allow_arithmetic_fallback=settings.allow_fallback,
            allow_software=settings.allow_software,
        )


@dataclass(frozen=True)
class Suite:
    """The cases to run. Each lies in the folder of its name."""

    folder: Path
    onnx_version: str
    cases: list[NodeCase]


_CASES = TypeAdapter(list[NodeCase])


@contextmanager
def open_suite(operators: Sequence[str] = ()) -> Iterator[Suite]:
    """The cases of these operators, or of all."""
    onnx_version = version("onnx")
    name = f"onnx-{onnx_version}-{_LAYOUT}"
    with ExitStack() as stack:
        try:
            folder = cache_folder("conformance") / name
            cases = _provide(folder, operators)
        except OSError:  # a cache that cannot be written only costs time
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="normcheck-")), name)
            cases = _provide(folder, operators)
        yield Suite(folder, onnx_version, cases)


def _provide(folder: Path, operators: Sequence[str]) -> list[NodeCase]:
    if cases := _read(folder, operators):
        return cases
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="partial-") as scratch:
        written = Path(scratch, "cases")
        cases = _write_all(written)
        # Another process may have been quicker, and be using its own by now.
        if not _read(folder, operators):
            remove_entry(folder)
            written.rename(folder)
    return _select(cases, operators)


def _read(folder: Path, operators: Sequence[str]) -> list[NodeCase]:
    """The cached cases. None if a file is missing or changed, which would otherwise be blamed on the runtime."""
    index = read_note(folder / _INDEX)
    cases = _select(_CASES.validate_json(index), operators) if index else []
    with suppress(OSError):
        if all(_digest(folder / case.name) == case.digest for case in cases):
            return cases
    return []


def _select(cases: list[NodeCase], operators: Sequence[str]) -> list[NodeCase]:
    known = {case.operator.lower(): case.operator for case in cases}
    for name in operators:
        if name.lower() not in known:
            raise InputError(f"--op: ONNX has no case for an operator {name!r}: {suggest(name, known.values())}")
    wanted = {known[name.lower()] for name in operators}
    return [case for case in cases if case.operator in wanted or not wanted]


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*.*")):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def _write_all(folder: Path) -> list[NodeCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow and divide by zero on purpose
        made = {case.name: case for case in loader.load_model_tests(kind="node")}
    cases = []
    for name, case in made.items():
        # An expanded case holds the operator's definition in other operators, and its plain twin the operator.
        plain = made.get(_EXPANDED.sub("", name), case)
        assert plain.model
        cases.append(_write(folder / name, case, plain.model.graph.node[0]))
    cases.sort(key=lambda case: (case.operator.lower(), case.name))
    write_sealed(folder / _INDEX, lambda file: file.write(_CASES.dump_json(cases)))
    return cases


def _write(folder: Path, case: TestCase, node: NodeProto) -> NodeCase:
    assert case.model
    assert case.data_sets
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(case.model.SerializeToString())
    signature = onnx_format.read(folder / "model.onnx", None).signature
    scales: dict[str, float | None] = {}
    for number, (inputs, outputs) in enumerate(case.data_sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir()
        for side, infos, values in (("input", signature.inputs, inputs), ("output", signature.outputs, outputs)):
            for position, (info, value) in enumerate(zip(infos, values, strict=True)):
                given: Any = numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
                if not isinstance(given, np.ndarray | np.generic):  # `types` has such a case skipped
                    continue
                tensor = numpy_helper.from_array(np.asarray(given), info.name)
                (data_set / f"{side}_{position}.pb").write_bytes(tensor.SerializeToString())
                if side == "output":
                    scales[info.name] = _scale(np.asarray(given))
    return NodeCase(
        name=case.name,
        operator=node.op_type,
        rtol=case.rtol,
        atol=case.atol,
        random=_is_random(node, case.data_sets[0][0]),
        types=sorted({info.dtype for info in (*signature.inputs, *signature.outputs) if info.dtype}),
        scales=scales,
        digest=_digest(folder),
    )


def _scale(array: Array) -> float | None:
    """A float output's typical magnitude: the median, since one huge mask value must not excuse every other element."""
    if not issubclass(array.dtype.type, np.floating):
        return None
    magnitudes = np.abs(array[np.isfinite(array) & (array != 0)]).astype(np.float64)
    return float(np.quantile(magnitudes, 0.5, method="lower")) if magnitudes.size else 0.0


def _is_random(node: NodeProto, inputs: Sequence[Array]) -> bool:
    if node.op_type != "Dropout":
        return node.op_type in RANDOM_OPERATORS
    values = dict(zip(filter(None, node.input), inputs, strict=True))
    _, ratio, training_mode, *_ = (*node.input, "", "")
    return bool(values.get(training_mode, False)) and bool(values.get(ratio, 0.5))
