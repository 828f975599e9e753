"""Tiny PyTorch programs, and their exports. Importing this skips the test where torch is not installed."""

import json
import warnings
from zipfile import ZipFile

import pytest

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    """A module whose `forward` is a function of itself and of its inputs, which keep their names."""

    def __new__(cls, forward, **parts):
        return super().__new__(type("Net", (cls,), {"forward": forward}))

    def __init__(self, forward, **parts):
        super().__init__()
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)
        self.eval()


def save(path, module, *inputs, free=None, named=None):
    torch.export.save(torch.export.export(module, inputs, named, dynamic_shapes=free), path)
    return path


def traced(path, module, *inputs, **options):
    """The module as the tracing exporter writes it."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, inputs, path, dynamo=False, **options)
    return path


def edited(path, change, suffix="models/model.json"):
    """Rewrite the archive in place, with the text of its files of that suffix changed."""
    with ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, change(content.decode()) if name.endswith(suffix) else content)
    return path


def renamed(path, **names):
    """Give nodes other names than their operators'."""

    def change(text):
        for old, new in names.items():
            text = text.replace(json.dumps(old), json.dumps(new))
        return text

    return edited(path, change)


def two_outputs(path):
    net = Net(lambda self, x: {"y": (y := x.relu()), "z": y * 2 + x})
    return renamed(save(path, net, torch.ones(2, 4)), mul="twice")


def difference(path):
    rows = {0: torch.export.Dim("n")}
    return save(path, Net(lambda self, b, a: {"y": b - a}), torch.ones(2, 4), torch.ones(2, 4), free=(rows, rows))


def unknown_operator(path):
    save(path, Net(lambda self, x: {"y": x.relu()}), torch.ones(2, 4))
    return edited(path, lambda text: text.replace("torch.ops.aten.relu.default", "torch.ops.acme.Frobnicate.default"))


def product(path, weights):
    return save(path, Net(lambda self, x: {"y": x @ self.w}, w=torch.tensor(weights)), torch.ones(weights.shape))
