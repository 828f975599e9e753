"""ONNX Runtime's CUDA and TensorRT providers: which GPUs they have, and whether one works."""

import numpy as np

from normcheck.runtimes import nvidia
from normcheck.runtimes.base import Hardware, UnavailableError
from normcheck.runtimes.onnxruntime.builds import PROBE_MODEL, PROVIDERS
from normcheck.signature import Tensors

# y = Conv(x, w) on float[1,1,2,2], at IR 8 and opset 17. The provider loads cuDNN only when a node calls it.
_CONVOLUTION = bytes.fromhex(
    "08083a6b0a0f0a01780a01771201792204436f6e761201675a1b0a017812160a14080112100a0208010a0208010a0208020a0208025a1b0a"
    "017712160a14080112100a0208010a0208010a0208020a020802621b0a017912160a14080112100a0208010a0208010a0208010a02080142"
    "040a001011"
)


def probe(device: str) -> list[Hardware]:
    """List the GPUs. That asks only the driver, and puts no work on any."""
    import onnxruntime

    if PROVIDERS[device] not in onnxruntime.get_available_providers():
        raise UnavailableError(
            f"this build of ONNX Runtime has no {PROVIDERS[device]}; on a machine with an NVIDIA GPU, "
            "install normcheck's 'cuda' extra in place of 'cpu'"
        )
    gpus = nvidia.gpus()
    onnxruntime.preload_dlls()
    if device == "tensorrt":
        nvidia.preload_tensorrt()
    return [Hardware(gpu.name, index, gpu.driver) for index, gpu in enumerate(gpus)]


def try_out(device: str, index: int) -> None:
    ones = np.ones((1, 1, 2, 2), np.float32)
    # TensorRT leaves nodes to the CUDA provider, so it needs cuDNN too.
    _compute("cuda", index, _CONVOLUTION, {"x": ones, "w": ones}, "CUDA 13 and cuDNN 9")
    if device == "tensorrt":
        _compute(device, index, PROBE_MODEL, {"x": np.ones(1, np.float32)}, "TensorRT 10")


def _compute(device: str, index: int, model: bytes, inputs: Tensors, needs: str) -> None:
    import onnxruntime

    provider, chosen = PROVIDERS[device], {"device_id": str(index)}
    # Each provider of the chain takes GPU 0 unless it is told another.
    providers = [(PROVIDERS[one], chosen) for one in dict.fromkeys((device, "cuda"))]
    try:
        session = onnxruntime.InferenceSession(model, providers=providers, enable_fallback=False)
        # A provider whose libraries are missing is still listed, and runs on the CPU without raising.
        if session.get_providers()[0] == provider:
            session.run(None, inputs)
            return
        cause = "its libraries do not load"
    except Exception as error:  # ONNX Runtime's have no closer base
        cause = str(error).strip().rpartition("Status Message: ")[2]
    raise UnavailableError(f"{provider} does not work on GPU {index} ({cause}); it needs {needs}")
