# acme_normcheck.py
import numpy as np

from normcheck.runtimes.base import Adapter, DeviceType, Hardware, Observation, UnavailableError
from normcheck.signature import Signature, TensorInfo


class Acme(Adapter):
    module = "acme"
    devices = {"npu": DeviceType(kind="npu", family="acme", precision="f16")}
    formats = frozenset({"onnx"})

    @classmethod
    def version(cls):
        import acme

        return acme.__version__

    @classmethod
    def probe(cls, device):
        import acme

        if not acme.cards():
            raise UnavailableError("no card is found; load the acme kernel module")
        return [Hardware(card.name, index, card.driver) for index, card in enumerate(acme.cards())]

    def load(self):
        import acme

        self.net = acme.read(self.setup.model)

    def prepare(self):
        self.net.compile(self.setup.index, self.setup.shapes, self.setup.precision)

    def signature(self):
        return Signature(*(tuple(map(TensorInfo, names)) for names in (self.net.inputs, self.net.outputs)))

    def run(self, inputs):
        return {name: np.asarray(value) for name, value in self.net.infer(inputs).items()}

    def observe(self):
        return Observation(self.net.device, self.net.precision, self.net.nodes_by_device())
