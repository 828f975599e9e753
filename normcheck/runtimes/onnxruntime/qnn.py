"""Qualcomm's QNN plugin for ONNX Runtime, on a Hexagon NPU (the HTP) or, on x86, on Qualcomm's simulator of one."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from normcheck.errors import InputError, suggest
from normcheck.runtimes.base import Hardware, UnavailableError
from normcheck.runtimes.native import printed_so_far
from normcheck.runtimes.onnxruntime.builds import PROVIDERS
from normcheck.signature import Array

# Qualcomm's number for each chip. The plugin only warns of a name that it does not know, so it is given the number.
SOCS = {
    "sm8350": 30, "sm7325": 35, "sm8450": 36, "sm8475": 42, "sm8550": 43, "sm8650": 57, "sc8380xp": 60,
    "qcs8550": 66, "sm8635": 68, "sm8750": 69, "sm7675": 70, "qcs9100": 77, "sm8850": 87, "sc8480xp": 88,
}  # fmt: skip
# With no chip named, the simulator computes in f32, or as the chip of the process's last session.
_SIMULATED_SOC = "sm8650"

# y = Add(x, z) on float[2], at IR 8 and opset 17. The child may have no `onnx` package to build these with.
_SUM_IN_F32 = bytes.fromhex(
    "08083a460a0e0a01780a017a12017922034164641201675a0f0a0178120a0a08080112040a0208025a0f0a017a120a0a08080112040a0208"
    "02620f0a0179120a0a08080112040a02080242040a001011"
)
# The same on float16[2].
_SUM_IN_F16 = bytes.fromhex(
    "08083a460a0e0a01780a017a12017922034164641201675a0f0a0178120a0a08080a12040a0208025a0f0a017a120a0a08080a12040a0208"
    "02620f0a0179120a0a08080a12040a02080242040a001011"
)
# The same on uint8[2], between DequantizeLinear and QuantizeLinear with a scale of 1.
_QUANTISED_SUM = bytes.fromhex(
    "08083abb010a1e0a01780a01730a016f120161221044657175616e74697a654c696e6561720a1e0a017a0a01730a016f1201622210446571"
    "75616e74697a654c696e6561720a0e0a01610a016212016322034164640a1c0a01630a01730a016f120179220e5175616e74697a654c696e"
    "6561721201672a0b100122040000803f4201732a0810022a010042016f5a0f0a0178120a0a08080212040a0208025a0f0a017a120a0a0808"
    "0212040a020802620f0a0179120a0a08080212040a02080242040a001011"
)
# Added to 1, the first of these is lost in f16, and both are in bf16.
_SMALL = (2.0**-13, 2.0**-10)


def spell_soc(device: str, value: str) -> str:
    """A chip's name, or its number if it has no name here."""
    if device != "qnn":
        raise InputError("soc is a key of onnxruntime:qnn only")
    if re.fullmatch(r"[1-9][0-9]{0,3}", value):
        return next((name for name, number in SOCS.items() if number == int(value)), value)
    if value.lower() not in SOCS:
        raise InputError(f"unknown soc {value!r}: {suggest(value, SOCS)}. For another, give its QNN soc_model number")
    return value.lower()


def probe() -> Hardware:
    _, simulated = _listed_device()
    observed_precision(None, "f16", "f32")
    from onnxruntime_qnn import build_and_package_info as build

    driver = f"onnxruntime-qnn {build.__version__}, QNN {build.qnn_version}"
    return Hardware("Qualcomm HTP simulator" if simulated else _npu_name(), driver=driver, software=simulated)


def add_provider(options: Any, soc: str | None, precision: str) -> None:
    import onnxruntime_qnn

    device, simulated = _listed_device()
    # By default the plugin leaves the quantisers at a model's border to the CPU, and no run could avoid fallback.
    settings = {"backend_path": onnxruntime_qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
    if soc := soc or (_SIMULATED_SOC if simulated else None):
        settings["soc_model"] = str(SOCS.get(soc, soc))
    if precision == "bf16":
        settings["htp_bf16_enable"] = "1"
    options.add_provider_for_devices([device], settings)


@cache
def observed_precision(soc: str | None, asked: str, model_precision: str) -> str | None:
    """The type in which the NPU adds a model's floats under these settings, or None if it has only integers.

    The plugin reports none, and what it does depends on the chip, so this looks at what a small sum loses.
    """
    _listed_device()
    model, dtype = (_SUM_IN_F16, "float16") if model_precision == "f16" else (_SUM_IN_F32, "float32")
    with suppress(Exception):  # ONNX Runtime's have no closer base
        sums = _add_one(model, np.array(_SMALL, dtype), soc, asked).tolist()
        return ("f32", "f16", "bf16")[sum(total - 1 < small / 2 for total, small in zip(sums, _SMALL, strict=True))]
    try:
        _add_one(_QUANTISED_SUM, np.ones(2, np.uint8), soc, asked)
    except Exception as error:
        # When the back end does not start, the plugin only logs why, and leaves every node to the CPU.
        logged = re.findall(r"SetupBackend failed ([^\n\x1b]+)", printed_so_far())
        cause = logged[-1] if logged else str(error).strip().rpartition(" : ")[2]
        raise UnavailableError(f"QNN does not start{f' for soc={soc}' if soc else ''} ({cause.rstrip('.')})") from None
    return None


def _add_one(model: bytes, z: Array, soc: str | None, precision: str) -> Array:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    add_provider(options, soc, precision)
    session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    return np.array(session.run(None, {"x": np.ones_like(z), "z": z})[0])


@cache
def _listed_device() -> tuple[Any, bool]:
    """The device to give the plugin, and whether the simulator stands behind it."""
    import onnxruntime

    try:
        import onnxruntime_qnn
    except ImportError:
        raise UnavailableError("onnxruntime-qnn is not installed; add normcheck's 'qnn' extra") from None
    onnxruntime.register_execution_provider_library(PROVIDERS["qnn"], onnxruntime_qnn.get_library_path())
    listed = [one for one in onnxruntime.get_ep_devices() if one.ep_name == PROVIDERS["qnn"]]
    # The plugin offers the processor for its simulator, and may offer a virtual NPU, which only compiles.
    for kind in ("NPU", "CPU"):
        for one in listed:
            if one.device.type.name == kind and one.device.metadata.get("is_virtual") != "1":
                return one, kind == "CPU"
    raise UnavailableError("ONNX Runtime finds no Qualcomm NPU; on Linux it needs access to /dev/fastrpc-cdsp")


def _npu_name() -> str:
    """The name tells one chip's history from another's, and on Linux the plugin's is the same for all."""
    with suppress(OSError):
        return f"Qualcomm {Path('/sys/devices/soc0/machine').read_text().strip()} NPU"
    return str(_listed_device()[0].device.metadata.get("Description") or "Qualcomm NPU")
