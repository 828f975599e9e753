"""The runs of the table, each with the verdict that is right."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trained import Trained

from normcheck.execute.devices import probe_devices
from normcheck.schema.targets import Target
from verdict_table.direct import survey
from verdict_table.planting import FAULTS, choose_site

# A pair of a model and a target is left out if one inference takes more processor time.
MOST_SECONDS = 5
# Qualcomm's simulator takes longer over nearly every model. It has a limit, and a table, of its own.
SIMULATOR, MOST_SIMULATED_SECONDS = "onnxruntime:qnn", 25
# The others widen an f16 model to f32.
_COMPUTES_IN_F16 = ("onnxruntime:webgpu", SIMULATOR)

# Runtimes that really are wrong on an unedited file, by model, precisions and target. Each figure is the l2_rel on the
# model's examples from plain ONNX Runtime's answer for the same file, as `verdicts.py survey` prints it.
_TRAINS = "the evaluator normalises by the batch's own statistics before operator set 14"
_LENGTHS = "it ignores sequence_lens, and so reads a shorter row's padding"
_OVERFLOWS = "a sum of squares reaches 124,000, which f16 cannot hold"
# The examples have a batch of 1, so only calling the runtime on a larger one shows these.
_ONES = "for a batch of 2, every probability is 1"
_SECOND_ROW = "for a batch of 2, the embeddings' second row is off by up to 6.2 behind their LayerNorm"
WRONG_RUNTIMES = {
    ("minilm", "int8", "mnn:cpu"): "off by 1.2 from the f32 model, where the other runtimes are off by 0.28",
    ("minilm", "int8", SIMULATOR): _SECOND_ROW,
    ("cross_encoder", "f16 int8", SIMULATOR): _SECOND_ROW,
    ("silero_vad", "f32 f16", "onnxruntime:webgpu"): "off by 0.93, and others by 0.001 at most: a Conv is wrong alone",
    ("ocr_detector", "f32 f16", "onnx:cpu"): f"off by 0.062 and by 1: {_TRAINS}",
    # On an AMD EPYC. On a Xeon with AMX it is off by only 0.094, and its pass there is right.
    ("ocr_detector", "int8", "openvino:cpu"): "off by 1, and WebGPU by 0.036: it finds no text on a page full of it",
    ("ocr_detector", "int8", "mnn:cpu"): "its output has 24 channels, and not 1",
    ("magika", "f32 f16", "mnn:cpu"): "off by 0.46, and others by 0.002 at most",
    ("magika", "f16", "onnxruntime:webgpu"): f"off by 1: {_OVERFLOWS}",
    ("magika", "f16", "onnx:cpu"): f"it gives NaN: {_OVERFLOWS}",
    ("magika", "f16 int8", SIMULATOR): "off by 0.61 and by 1e6: a sum of squares passes what f16 can hold",
    ("ocr_recogniser", "f32 f16", "onnx:cpu"): f"off by 0.22 and by 0.42: {_TRAINS}",
    ("ocr_recogniser", "int8", "mnn:cpu"): "60% of its output is not finite",
    ("ocr_classifier", "f32 f16", "onnx:cpu"): f"off by 0.038, and others by 0.005 at most: {_TRAINS}",
    ("ocr_classifier", "f32 f16", "opencv:cpu"): _ONES,
    ("ocr_classifier", "f32 f16", "opencv:opencl"): _ONES,
    ("tashkeel", "f32 f16 int8 ir", "openvino:cpu"): f"off by 0.18 to 0.28, and WebGPU by 0.004 at most: {_LENGTHS}",
    ("tashkeel", "f32 f16", "onnx:cpu"): f"off by 0.28: {_LENGTHS}",
    ("tashkeel", "f16 int8", SIMULATOR): "off by 0.56 and by 0.79: Pow gives -4 as the square of -0",
}
# Conversions that really are unfaithful, by model and precision, with the l2_rel from the f32 model's answer.
WRONG_CONVERSIONS = {
    ("ocr_detector", "f16"): "off by 0.74 on every runtime: the converter cuts a variance of 9.8e7 down to 1e4",
}


@dataclass(frozen=True)
class Case:
    half: str
    model: str
    precision: str
    # "as it is", "against f32", "real fault", or the name of a planted fault.
    trial: str
    target: str
    # Why the run must not pass. None if it must.
    wrong: str | None
    path: Path
    original: Path | None = None
    # Where the fault goes. `path` is the file without it.
    site: str | None = None
    inputs: tuple[Path, ...] = ()
    too_slow: bool = False


def open_targets() -> dict[str, bool]:
    """The targets that read ONNX and open here, and whether each is a software device."""
    found = {device.target: device.software for device in probe_devices() if device.available}
    return {
        name: software
        for name, software in found.items()
        if "onnx" in Target.parse(name).adapter.formats and Target.parse(name).runtime not in ("planted", "faulty")
    }


def targets_for(precision: str, targets: list[str]) -> list[str]:
    if precision == "ir":
        return [target for target in targets if "openvino" in Target.parse(target).adapter.formats]
    in_f16 = precision == "f16"
    return [f"{target},precision=f16" if in_f16 and target.endswith(":webgpu") else target for target in targets]


def cases_of(model: Trained, precision: str, targets: list[str], seed: int, everywhere: bool) -> Iterator[Case]:
    """One file's cases. Unless `everywhere`, each fault meets one target and a conversion two."""
    path = model.file(precision)
    if path is None:
        return
    surveys = {target: survey(model, precision, target) for target in targets_for(precision, targets)}
    most = {target: MOST_SIMULATED_SECONDS if target.startswith(SIMULATOR) else MOST_SECONDS for target in surveys}
    slow = {target for target, seen in surveys.items() if seen.get("seconds", 0) > most[target]}
    wrong = {target: _fault_of(model.name, precision, target) for target in surveys}
    sound = [t for t, seen in surveys.items() if "refusal" not in seen and t not in slow and not wrong[t]]
    real_f16 = [target for target in sound if precision == "f16" and target.startswith(_COMPUTES_IN_F16)]

    def case(trial: str, target: str, why: str | None, **more: object) -> Case:
        return Case(model.half, model.name, precision, trial, target, why, path, too_slow=target in slow, **more)

    unfaithful = WRONG_CONVERSIONS.get((model.name, precision))
    if precision == "ir":
        yield from (case("against f32", one, unfaithful or wrong[one], original=model.f32()) for one in surveys)
        return
    yield from (case("as it is", target, wrong[target]) for target in surveys)
    if precision == "f16":
        for target in sound if everywhere else dict.fromkeys([*sound[:1], *real_f16]):
            yield case("against f32", target, unfaithful, original=model.f32())
    for turn, fault in enumerate(FAULTS if sound else (), zlib.crc32(f"{model.name} {precision}".encode())):
        if found := choose_site(model, precision, fault, seed):
            why = f"at {found['site']}, which moves the answer by {found['moved']:.3g}"
            for target in sound if everywhere else real_f16 or [sound[turn % len(sound)]]:
                yield case(fault, target, why, original=path, site=found["site"])


def _fault_of(model: str, precision: str, target: str) -> str | None:
    device = target.partition(",")[0]
    listed = WRONG_RUNTIMES.items()
    return next((why for key, why in listed if key[::2] == (model, device) and precision in key[1].split()), None)


def real_faults(folder: Path) -> Iterator[Case]:
    """Folders in ONNX's test layout, each with a `case.json`. They get their inputs, and not their outputs."""
    for file in sorted(folder.glob("*/case.json")):
        facts, here = json.loads(file.read_text()), file.parent
        inputs = sorted(here.glob("test_data_set_0/input_*.pb"), key=lambda path: int(path.stem.rpartition("_")[2]))
        why = None if facts["expect"] == "pass" else facts["why"]
        target = f"{facts['runtime']}:cpu"
        yield Case(
            "real faults", here.name, "f32", "real fault", target, why, here / "model.onnx", inputs=tuple(inputs)
        )
