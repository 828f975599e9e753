"""ONNX Runtime with one planted fault, chosen as `faulty:cpu,fault=NAME`. It registers like any third party's."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from normcheck.runtimes.base import DeviceType, Observation, Option
from normcheck.runtimes.onnxruntime import OnnxRuntime


class Faulty(OnnxRuntime):
    devices: ClassVar = {"cpu": DeviceType("cpu", "cpu")}
    options: ClassVar = {"fault": Option()}

    def __init__(self, setup):
        super().__init__(setup)
        # A file stands for the state of the device itself, which spoils every model.
        device = Path(os.environ.get("FAULTY_DEVICE", ""))
        self.fault = device.read_text() if device.is_file() else setup.options.get("fault")
        self.calls, self.previous, self.swapped = 0, None, False

    def load(self):
        if self.fault == "relu_is_identity":
            import onnx

            model = onnx.load(self.setup.model)
            for node in model.graph.node:
                node.op_type = node.op_type.replace("Relu", "Identity")
            onnx.save(model, "edited.onnx")
            self.setup = replace(self.setup, model="edited.onnx")
        super().load()

    def signature(self):
        seen = super().signature()
        if self.fault == "other_batch":
            first = seen.inputs[0]
            return replace(seen, inputs=(replace(first, shape=(7, *first.shape[1:])),))
        return seen

    def run(self, inputs):
        self.calls += 1
        outputs = super().run(inputs)
        return getattr(self, f"_{self.fault}", lambda outputs, last: None)(outputs, list(outputs)[-1]) or outputs

    def observe(self):
        seen = super().observe()
        if self.fault == "elsewhere" or (self.fault == "leaves_later" and self.calls > 1):
            return Observation("dsp", "f32", {"dsp": ["all"]})
        if self.fault == "no_node":
            return Observation("cpu", "f32", {"dsp": ["all"]})
        if self.fault == "partly_elsewhere":
            return replace(seen, placement=seen.placement | {"dsp": ["stray"]})
        return seen

    def last_run_ms(self):
        """`fault=says_12` claims 12 ms for each call, so that a test of latency needs no clock."""
        return float(self.fault.removeprefix("says_")) if (self.fault or "").startswith("says_") else None

    def swap_partner(self):
        return self.setup if self.fault in ("swaps", "swaps_badly") else None

    def swap_backends(self, other):
        self.session, other.session = other.session, self.session
        other.swapped = not other.swapped

    def _swaps_badly(self, outputs, last):
        outputs[last] += self.swapped

    def _missing(self, outputs, last):
        del outputs[last]

    def _nan(self, outputs, last):
        outputs[last].flat[-1] = np.nan

    def _wrong_last(self, outputs, last):
        outputs[last].flat[0] += 0.01

    def _flat(self, outputs, last):
        outputs[last] = outputs[last].reshape(-1)

    def _double(self, outputs, last):
        outputs[last] = outputs[last].astype(np.float64)

    def _previous(self, outputs, last):
        answer, self.previous = self.previous or outputs, outputs
        return answer

    def _frozen(self, outputs, last):
        self.previous = self.previous or outputs
        return self.previous

    def _cold(self, outputs, last):
        outputs[last] *= self.calls > 1

    def _worn(self, outputs, last):
        outputs[last] += self.calls > 8

    def _raises_later(self, outputs, last):
        if self.calls > 1:
            raise RuntimeError("the queue is wedged")

    def _noisy(self, outputs, last):
        os.write(1, b'{"names": [], "ms": 0}\n\xff\xfe chatter\n')

    def _segfault(self, outputs, last):
        print("about to read address 0")
        ctypes.string_at(0)

    def _exits(self, outputs, last):
        os._exit(0)

    def _greedy(self, outputs, last):
        self.hoard = np.ones(600 * 2**20, np.uint8)

    def _hangs(self, outputs, last):
        print("waiting for the device")
        Path(os.environ["FAULTY_PID_DIR"], str(os.getpid())).touch()
        time.sleep(600)

    def _hangs_with_helper(self, outputs, last):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
        Path(os.environ["FAULTY_PID_DIR"], str(helper.pid)).touch()
        self._hangs(outputs, last)

    def _gated(self, outputs, last):
        """Right, but only once the test lets it go on."""
        folder = Path(os.environ["FAULTY_PID_DIR"])
        (folder / str(os.getpid())).touch()
        while not (folder / "go").exists():
            time.sleep(0.02)

    def _jealous(self, outputs, last):
        """Answers only while every other process of its kind is stopped or gone."""
        import psutil  # not in every environment that loads this file

        folder = Path(os.environ["FAULTY_PID_DIR"])
        (folder / str(os.getpid())).touch()
        for other in {int(path.name) for path in folder.iterdir()} - {os.getpid()}:
            with suppress(psutil.NoSuchProcess):
                while psutil.Process(other).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                    time.sleep(0.01)

    def _wrong_for_three(self, outputs, last):
        outputs[last] += len(outputs[last]) == 3

    def _saturates(self, outputs, last):
        outputs[last] = outputs[last].clip(-(2**15), 2**15 - 1)

    def _slow(self, outputs, last):
        time.sleep(0.02)
