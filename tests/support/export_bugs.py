"""Two small PyTorch models, and the bugs that an export of them can have. The benchmark uses them too.

A bug that an exporter really commits is left to it. The others are edits of the module or of the file.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.masks = nn.Linear(16, 48), nn.Linear(16, 16), True

    def forward(self, x, mask):
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        keep = mask[:, None, None, :].bool() if self.masks else None
        mixed = functional.scaled_dot_product_attention(q, k, v, keep)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(16, eps=1e-6), Attention()
        self.up, self.drop, self.down = nn.Linear(16, 32), nn.Dropout(0.1), nn.Linear(32, 16)

    def forward(self, x, mask):
        x = x + self.attention(self.norm(x), mask)
        return x + self.down(self.drop(functional.gelu(self.up(x))))


class Pool(nn.Module):
    def forward(self, x):
        return x.sum(1) / x.shape[1]


class PoolByLen(nn.Module):
    def forward(self, x):
        return x.sum(1) / len(x[0])


class PoolByView(nn.Module):
    def forward(self, x):
        return x.reshape(-1, int(x.shape[1]), 16).mean(1)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.blocks = nn.Embedding(100, 16), nn.ModuleList([Block(), Block()])
        self.pool, self.head = Pool(), nn.Linear(16, 8)
        nn.init.normal_(self.words.weight, std=0.1)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids)
        for block in self.blocks:
            x = block(x, attention_mask)
        return self.head(self.pool(x))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.bright, self.dark = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        if torch.compiler.is_exporting():
            return torch.cond(x.mean() > -0.5, self.bright, self.dark, (x,))
        if x.mean() > -0.5:
            return self.bright(x)
        return self.dark(x)


class Damp(nn.Module):
    def forward(self, x):
        x = x.clone()
        # Tracing loses a write through `data`, and torch.export refuses one.
        (x if torch.compiler.is_exporting() else x.data)[:, :2].mul_(0.5)
        return x


class Normalise(nn.Module):
    def forward(self, x):
        x = x * 2000
        return x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1)


class Up(nn.Module):
    mode = "bilinear"

    def forward(self, x):
        return functional.interpolate(x, scale_factor=2.0, mode=self.mode)


def _stage(channels, stride):
    return nn.Sequential(nn.Conv2d(channels, 8, 3, stride, 1), nn.BatchNorm2d(8), nn.ReLU())


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra = nn.Identity(), nn.Identity()
        self.stem, self.down, self.up = _stage(3, 1), _stage(8, 2), Up()
        self.edges, self.regions = nn.Conv2d(8, 4, 3, padding=1), nn.Conv2d(8, 4, 3, padding=1)
        for norm in (self.stem[1], self.down[1]):
            norm.running_mean.normal_(std=0.2)
            norm.running_var.uniform_(0.05, 0.5)

    def forward(self, picture, background):
        near = self.stem(self.first(picture) - 0.5 * background)
        both = near + self.up(self.extra(self.down(near)))
        return {"edges": self.edges(both), "regions": self.regions(both)}


@dataclass(frozen=True)
class Bug:
    model: type
    # The module that a diagnosis should name. None where no module is at fault.
    module: str | None
    # Modules that both the original and its export have in the place of the model's own.
    parts: dict = field(default_factory=dict)
    # What is done to the module before it is exported, and to the file after that.
    before: Callable = lambda module: None
    after: Callable = lambda path: None
    options: dict = field(default_factory=dict)
    # The default exporter does not commit it.
    needs_tracing: bool = False
    # The other runtimes for a CPU widen float16, and so rightly pass a model that would overflow it.
    target: str | None = None

    def original(self):
        torch.manual_seed(0)
        module = self.model()
        for name, part in self.parts.items():
            module.set_submodule(name, part())
        return module.eval()

    def inputs(self):
        random = torch.Generator().manual_seed(1)
        if self.model is Segmenter:
            return tuple(torch.rand(2, 3, 16, 16, generator=random) for _ in range(2))
        return torch.randint(100, (2, 7), generator=random), (torch.arange(7) < torch.tensor([[7], [4]])).long()

    def _free_axes(self):
        return {0: "batch"} if self.model is Segmenter else {0: "batch", 1: "tokens"}

    def _dimensions(self):
        return [{axis: torch.export.Dim(name, max=64) for axis, name in self._free_axes().items()}] * 2

    def save_program(self, path):
        """torch.export refuses to freeze a size, so it gets the module that does not ask for that."""
        module = self.original()
        if self.model is Encoder:
            module.pool = Pool()
        torch.export.save(torch.export.export(module, self.inputs(), dynamic_shapes=self._dimensions()), path)
        return path

    def export(self, path, *, tracing=True):
        module = copy.deepcopy(self.original())
        self.before(module)
        is_text = self.model is Encoder
        options = {
            "input_names": ["input_ids", "attention_mask"] if is_text else ["picture", "background"],
            "output_names": ["scores"] if is_text else ["edges", "regions"],
        } | self.options
        if tracing:
            options["dynamic_axes"] = dict.fromkeys(options["input_names"], self._free_axes())
            options["training"] = torch.onnx.TrainingMode.PRESERVE
        else:
            options["dynamic_shapes"] = self._dimensions()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, self.inputs(), path, dynamo=not tracing, verbose=False, **options)
        self.after(Path(path))
        return path


def _set(path, **values):
    return lambda module: vars(module.get_submodule(path)).update(values)


def _to_f16(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(onnx.load(path), keep_io_types=True)
    OnnxModel.graph_topological_sort(model.graph)
    onnx.save(model, path)


FAITHFUL = {"encoder": Bug(Encoder, None), "segmenter": Bug(Segmenter, None)}
BUGS = {
    "size frozen in a divisor": Bug(Encoder, "pool", {"pool": PoolByLen}, needs_tracing=True),
    "size frozen in a shape": Bug(Encoder, "pool", {"pool": PoolByView}, needs_tracing=True),
    "branch frozen": Bug(Segmenter, "first", {"first": Gate}, needs_tracing=True),
    "dropout in training mode": Bug(Encoder, "blocks.1.drop", before=_set("blocks.1.drop", training=True)),
    "batch norm in training mode": Bug(Segmenter, "down.1", before=_set("down.1", training=True), needs_tracing=True),
    "swapped inputs": Bug(Segmenter, None, options={"input_names": ["background", "picture"]}),
    "swapped outputs": Bug(Segmenter, None, options={"output_names": ["regions", "edges"]}),
    "lost in-place update": Bug(Segmenter, "extra", {"extra": Damp}, needs_tracing=True),
    "changed interpolation": Bug(Segmenter, "up", before=_set("up", mode="nearest")),
    "wrong epsilon in a layer norm": Bug(Encoder, "blocks.0.norm", before=_set("blocks.0.norm", eps=1e-5)),
    "wrong epsilon in a batch norm": Bug(Segmenter, "down.1", before=_set("down.1", eps=1e-3)),
    "lost mask": Bug(Encoder, "blocks.1.attention", before=_set("blocks.1.attention", masks=False)),
    "overflow in f16": Bug(Segmenter, "extra", {"extra": Normalise}, after=_to_f16, target="onnx:cpu"),
}
