"""Runtimes that leave one entry of a language model's cache in place for the next text."""

from normcheck.runtimes.onnxruntime import OnnxRuntime
from normcheck.runtimes.openvino import OpenVino


class Leaky(OnnxRuntime):
    left = None

    def run(self, inputs):
        outputs = super().run(inputs)
        if not inputs["past_key_values.0.key"].size:
            _leak(self, [x for name, x in outputs.items() if name.startswith("present")])
        return outputs


class LeakyIr(OpenVino):
    left = None

    def reset(self):
        super().reset()
        self.is_new = True

    def run(self, inputs):
        import openvino

        outputs = super().run(inputs)
        if self.is_new:
            self.is_new, states = False, self.first.request.query_state()
            _leak(self, arrays := [state.state.data.copy() for state in states])
            for state, array in zip(states, arrays, strict=True):
                state.state = openvino.Tensor(array)
        return outputs


def _leak(adapter, cache):
    """The second slot keeps what the text before had there."""
    before, adapter.left = adapter.left, [x[:, :, 1].copy() for x in cache]
    for array, entry in zip(cache, before or (), strict=False):
        array[:, :, 1] = entry
