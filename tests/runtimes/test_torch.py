"""The torch adapter beyond the contract: its precisions, its compiler, and float64 as the truth."""

import numpy as np
import pytest

from normcheck import Rule
from normcheck.runtimes.base import Setup
from normcheck.runtimes.torch import Torch
from support.pt2_models import Net, edited, renamed, save, torch
from support.running import run_one

Dim, nn = torch.export.Dim, torch.nn
X = np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8)


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def opened(path, inputs, outputs=("y",), **setup):
    """The adapter in this process, which spares a child and its reference."""
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    adapter = Torch(Setup("cpu", "pt2", str(path), shapes, list(outputs), **setup))
    adapter.load()
    adapter.prepare()
    return adapter


def truth(path, **inputs):
    adapter = opened(path, inputs, as_truth=True)
    return adapter.run(inputs)["y"], adapter.observe().precision


def linear(dtype=torch.float32):
    return Net(lambda self, x: {"y": self.layer(x).tanh()}, layer=nn.Linear(8, 8)).to(dtype)


def test_with_no_flags_a_program_is_held_to_itself_in_float64(tmp_path):
    path = save(tmp_path / "n.pt2", linear(), torch.tensor(X), free=({0: Dim("batch", max=5)},))
    run = run_one(path, "torch:cpu,threads=1", profile=True)
    assert run.outcome == "pass", run.message
    assert "float64" in run.message
    assert 0 < run.worst_norms().floors < 100
    assert [one.shapes["x"] for one in run.input_sets if one.label == "resized"] == [[5, 8]]
    assert {node.operator for node in run.profile} == {"linear", "tanh"}


def test_a_program_that_cannot_be_widened_is_no_witness_for_itself(tmp_path):
    net = Net(lambda self, x: (x.view(torch.int32) >> 1).float())
    run = run_one(save(tmp_path / "n.pt2", net, torch.tensor(X)), "torch:cpu")
    assert run.outcome == "inconclusive"
    assert "own reference" in run.message


def test_a_program_in_training_mode_names_its_dropout(tmp_path):
    path = save(tmp_path / "n.pt2", nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.tensor(X))
    run = run_one(path, "torch:cpu")
    assert run.outcome == "inconclusive"
    assert "dropout" in run.message
    assert "eval()" in run.message


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_truth_is_wide_through_casts_and_buffers_and_has_the_declared_type(tmp_path, dtype):
    def forward(self, x):
        total = torch.zeros(2, 8, dtype=dtype)
        total += (x + self.large).to(torch.bfloat16).to(dtype)
        return {"y": total - self.large}

    x = X.round()
    path = save(
        tmp_path / "n.pt2", Net(forward, large=torch.full((8,), 4096.0, dtype=dtype)), torch.tensor(x).to(dtype)
    )
    y, precision = truth(path, x=x.astype(np.float16) if dtype == torch.float16 else x)
    assert (precision, y.dtype) == ("f64", np.float16 if dtype == torch.float16 else np.float32)
    assert np.array_equal(y, x)


def test_widening_keeps_what_float32_means_to_the_program(tmp_path):
    def forward(self, x):
        places = (torch.arange(8) * 10 * torch.tensor(0.7)).floor()
        chosen = torch.cond(x.sum() > 0, lambda x: x.float() + 1, lambda x: x.float() - 1, (x,))
        return {"y": torch.stack([self.norm(x * 1e-4), (1 / (x - x)).nan_to_num() * 1e-38, chosen + places])}

    net, x = Net(forward, norm=nn.RMSNorm(8)), X + 1
    y, precision = truth(save(tmp_path / "n.pt2", net, torch.tensor(x)), x=x)
    assert precision == "f64"
    np.testing.assert_allclose(y, net(torch.tensor(x))["y"].detach(), rtol=1e-5, atol=1e-6)


def test_a_program_on_bytes_is_widened_by_its_weights(tmp_path):
    net, x = Net(lambda self, x: {"y": self.layer(x / 255)}, layer=nn.Conv1d(2, 2, 3)), np.abs(X * 99).astype(np.uint8)
    assert truth(save(tmp_path / "n.pt2", net, torch.tensor(x)), x=x)[1] == "f64"


@pytest.mark.parametrize(
    ("stored", "asked", "seen"),
    [("f32", "bf16", "bf16"), ("f32", "tf32", "f32"), ("bf16", "f32", "f32"), ("bf16", "bf16", "bf16")],
)
def test_the_precision_is_the_one_that_was_used(tmp_path, stored, asked, seen):
    dtype = torch.bfloat16 if stored == "bf16" else torch.float32
    net = Net(lambda self, x: {"y": (x @ self.w - x).float()}, w=torch.eye(8, dtype=dtype) * (1 + 2**-7))
    x = np.full((2, 8), 1 + 2**-7, np.float32)
    path = save(tmp_path / "n.pt2", net, torch.tensor(x).to(dtype))
    adapter = opened(path, {"x": x}, precision=asked, model_precision=stored)
    assert adapter.run({"x": x})["y"][0, 0] == (2**-7 if seen == "bf16" else 2**-7 + 2**-14)
    assert adapter.observe().precision == seen


@pytest.mark.parametrize("target", ["torch:cpu", "torch:cpu,precision=bf16"])
def test_a_bfloat16_program_passes_with_no_flags(tmp_path, target):
    run = run_one(save(tmp_path / "n.pt2", linear(torch.bfloat16), torch.tensor(X).bfloat16()), target)
    assert run.outcome == "pass", run.message


def test_no_call_leaves_anything_for_the_next(tmp_path):
    def forward(self, x, flag, nothing, times):
        self.seen[:1].add_(1)
        inner = x.mul_(times) + self.seen
        return {"y": inner.relu_(), "none": None, "large": flag & (inner > 1), "rows": x.shape[0]}

    inputs = {"x": X.copy(), "flag": X > 1.5}
    example = (torch.tensor(X), torch.tensor(X > 0), None, 2)
    rows = {0: Dim("rows")}
    path = save(tmp_path / "n.pt2", Net(forward, seen=torch.zeros(8)), *example, free=(rows, rows, None, None))
    adapter = opened(renamed(path, add="inner"), inputs, ["y", "large", "rows", "inner"])
    inner = X * 2 + np.eye(8, dtype=np.float32)[0]
    for _ in range(2):
        np.testing.assert_equal(adapter.run(inputs), {"y": inner.clip(0), "large": X > 1.5, "rows": 2, "inner": inner})


def test_a_program_loads_without_its_gpu_and_its_classes(tmp_path):
    net = linear()
    path = save(tmp_path / "n.pt2", net, torch.tensor(X))
    edited(path, lambda text: text.replace('"type": "cpu", "index": null', '"type": "cuda", "index": 0'), ".json")
    edited(path, lambda text: text.replace("builtins.dict", "transformers.modeling_outputs.BaseModelOutput"))
    assert np.array_equal(opened(path, {"x": X}).run({"x": X})["y"], net(torch.tensor(X))["y"].detach())


def test_sizes_that_the_export_ruled_out_are_refused(tmp_path):
    net = Net(lambda self, batch: {"y": batch["x"] * (2 if batch["x"].shape[0] % 2 == 0 else 3)})
    path = save(tmp_path / "n.pt2", net, {"x": torch.tensor(X).repeat(2, 1)}, free=({"x": {0: Dim.AUTO}},))
    adapter = opened(path, {"batch_x": X})
    assert np.array_equal(adapter.run({"batch_x": X})["y"], X * 2)
    for shape in ((3, 8), (2, 7)):
        with pytest.raises(ValueError, match="exported"):
            adapter.run({"batch_x": np.ones(shape, np.float32)})


def test_inductor_compiles_while_preparing_and_for_every_size(tmp_path):
    net = Net(lambda self, x: {"y": (x * self.w).relu() / x.shape[0]}, w=torch.arange(8.0))
    path = save(tmp_path / "n.pt2", net, torch.tensor(X), free=({0: Dim("batch")},))
    sets = [{"x": np.tile(X, (times, 1))} for times in (1, 3)]
    answers = [{"y": net(torch.tensor(one["x"]))["y"].numpy()} for one in sets]
    run = run_one(path, "torch:cpu,compile=true", sets, answers, rule=Rule(linf=1e-5))
    assert run.outcome == "pass", run.message
    assert run.latency.prepare_ms > 10 * run.latency.first_ms
