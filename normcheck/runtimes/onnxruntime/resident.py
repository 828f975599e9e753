"""Calls whose outputs stay on the GPU, to be the inputs of the next."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np


def run(session: Any, inputs: Mapping[str, Any], outputs: Sequence[str], kept: Collection[str]) -> dict[str, Any]:
    """Infer. The `kept` outputs are the runtime's own values, wherever the nodes that make them ran."""
    from onnxruntime.capi._pybind_state import OrtDevice, OrtValue, SessionIOBinding

    host = OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), 0)
    binding = SessionIOBinding(session)
    # The runtime's values do not keep these alive.
    arrays = {name: np.asarray(x, order="C") for name, x in inputs.items() if isinstance(x, np.ndarray)}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arrays[name], host) if name in arrays else value)
    places = dict(zip((value.name for value in session.outputs_meta), session.output_meminfos, strict=True))
    for name in outputs:
        binding.bind_output(name, _device_of(places[name]) if name in kept else host)
    session.run_with_iobinding(binding, None)
    values = binding.get_outputs()
    return {name: values[at] if name in kept else values[at].numpy() for at, name in enumerate(outputs)}


def _device_of(memory: Any) -> Any:
    from onnxruntime.capi._pybind_state import OrtDevice

    kind = OrtDevice.cpu() if memory.name == "Cpu" else OrtDevice.gpu()
    return OrtDevice(kind, OrtDevice.default_memory(), memory.device_vendor_id, memory.device_id)
