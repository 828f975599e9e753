"""`verify` with a live PyTorch module as the original, and with tensors as PyTorch's users have them."""

import os
import random
import subprocess
import sys
import warnings
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from normcheck import InputError, Options, Run, verify
from normcheck.schema.targets import known_targets
from normcheck.testing import assert_passes

torch = pytest.importorskip("torch")
nn = torch.nn
QUICK = Options(time=0, diagnose=False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 4))

    def forward(self, x, y=None):
        return self.layers(x) if y is None else self.layers(x) - y


def exported(module: Any, args: Any, path: Path, **options: Any) -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, args, path, dynamo=False, **options)
    return path


def checked(path: Path, module: Any, inputs: Any = (), options: Options = QUICK, **more: Any) -> Run:
    return verify(path, "onnxruntime:cpu", reference_model=module, inputs=inputs, options=options, **more).runs[0]


def passes(path: Path, module: Any, inputs: Any = (), **more: Any) -> Run:
    run = checked(path, module, inputs, **more)
    assert run.outcome == "pass", run.message
    return run


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


@pytest.fixture
def x():
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def one(net, x, tmp_path):
    return exported(net, (x,), tmp_path / "one.onnx", input_names=["in"], dynamic_axes={"in": {0: "batch"}})


@pytest.fixture
def two(net, x, tmp_path):
    return exported(net, (x, x + 1), tmp_path / "two.onnx", input_names=["first", "second"])


def test_the_one_line_passes_and_fails_once_the_module_has_changed(net, x, one):
    assert_passes(verify(one, "openvino:cpu", reference_model=net, inputs=x, options=QUICK))
    net.layers[3].bias.data += 1
    with pytest.raises(AssertionError, match="mismatch"):
        assert_passes(verify(one, "openvino:cpu", reference_model=net, inputs=x, options=QUICK))
    net.layers[3].bias.data -= 1
    net.layers[0].register_forward_hook(lambda module, args, output: output.relu())
    assert checked(one, net, x).outcome == "mismatch"


def test_the_module_and_the_process_are_left_as_they_were(x, tmp_path):
    class Restless(Net):
        calls = 0

        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))
            self.seen, self.lock = [], (number for number in ())

        def forward(self, x):
            modes.add((self.training, torch.is_grad_enabled()))
            self.calls += 1
            self.seen.append((random.random(), np.random.rand(), torch.rand(1)))
            self.count += 1
            self.layers[0].weight.data.mul_(2)
            return self.layers(x.mul_(3))

    def state() -> list[Any]:
        return [
            [(t.tolist(), t.dtype, t.data_ptr(), t.requires_grad) for t in (x, *net.parameters(), *net.buffers())],
            [module.training for module in net.modules()],
            (net.calls, len(net.seen), torch.get_num_threads(), torch.get_default_dtype(), Path.cwd(), os.listdir()),  # noqa: PTH208
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]),
        ]

    modes, net = set(), Restless()
    path = exported(nn.Linear(4, 4), (x,), tmp_path / "other.onnx")
    net.layers[2].eval()
    net.layers[3].requires_grad_(False)
    before = state()
    assert checked(path, net, x.requires_grad_(False), Options(time=0)).outcome == "mismatch"
    assert state() == before
    assert modes == {(False, False)}


def test_a_module_that_keeps_state_gives_each_set_the_answer_of_a_first_call(x, tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.ones(()))

        def forward(self, x):
            y = x.relu() * self.count
            self.count = self.count + 1
            return y

    passes(exported(nn.ReLU(), (x,), tmp_path / "net.onnx"), Counting(), x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", ["function", "method", "script", "compiled", "parametrized", "program"])
def test_other_forms_of_a_module(form, net, x, one):
    class Same(nn.Module):
        def forward(self, weight):
            return weight * 1

    def parametrized():
        nn.utils.parametrize.register_parametrization(net.layers[0], "weight", Same())
        return net

    forms = {
        "function": lambda: lambda x: net(x),
        "method": lambda: net.forward,
        "script": lambda: torch.jit.script(net.layers),
        "compiled": lambda: torch.compile(net),
        "parametrized": parametrized,
        "program": lambda: torch.export.export(net.eval(), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]),
    }
    passes(one, forms[form](), x)
    assert net.layers[2].training == (form != "program")


def test_the_callers_inference_mode_and_autocast_do_not_count(net, x, one):
    with torch.inference_mode(), torch.autocast("cpu"):
        frozen = Net()
        frozen.load_state_dict(net.state_dict())
        passes(one, frozen, x.clone())
        passes(one, net, x)
    net(x).sum().backward()


def test_a_chain_ends_in_the_module(net, x, one, tmp_path):
    import openvino

    openvino.save_model(openvino.convert_model(one), tmp_path / "net.xml", compress_to_fp16=False)
    assert_passes(verify(tmp_path / "net.xml", "openvino:cpu", reference_model=[one, net], inputs=x, options=QUICK))
    with pytest.raises(InputError, match="last"):
        verify(tmp_path / "net.xml", "openvino:cpu", reference_model=[net, one])


def test_forms_of_inputs(net, x, two):
    y = (x + 1).t().contiguous().t().requires_grad_()
    forms = [
        [x, y],
        (x.numpy(), {"y": y}),
        {"second": y, "first": x},
        UserDict({"y": y, "x": x}),
        {"first": x},
        [(x, y), {"x": y, "y": x}],
        (),
    ]
    for inputs in forms:
        passes(two, net, inputs)


def test_tensors_need_no_module(net, x, two):
    y, answer = x + 1, net.eval()(x, x + 1)
    passes(two, None, (x, y), expected=answer)
    assert checked(two, None, (y, x), expected=answer).outcome == "mismatch"
    passes(two, torch.export.export(net, (x, y)), {"y": y, "x": x})


def test_nested_arguments_constants_and_outputs(x, tmp_path):
    @dataclass
    class Result:
        total: Any
        absent: Any
        parts: Any

    class Nested(nn.Module):
        def forward(self, pair, mode, absent, named, scale=2.0):
            parts = pair[0] * scale, named["a"] - pair[1]
            return {"total": parts[0] + parts[1] if mode == "add" else None, "absent": absent, "parts": parts}

    args = ((x, x + 1), "add", None, {"a": x * 3}, 1.5)
    path = exported(Nested(), args, tmp_path / "net.onnx")
    passes(path, Nested(), args)
    passes(path, lambda *args: Result(**Nested()(*args)), args)
    passes(path, Nested(), args[:4])


def test_swapped_outputs_and_inputs_are_a_mismatch(net, x, tmp_path):
    class Both(nn.Module):
        def forward(self, x):
            return x.sin(), x.cos()

    path = exported(Both(), (x,), tmp_path / "both.onnx", output_names=["sine", "cosine"])
    passes(path, lambda x: {"cosine": x.cos(), "sine": x.sin()}, x)
    assert checked(path, lambda x: (x.cos(), x.sin()), x).outcome == "mismatch"
    path = exported(net, (x, x + 1), tmp_path / "net.onnx", input_names=["y", "x"])
    assert checked(path, net, (x, x + 1)).outcome == "mismatch"


def test_a_module_in_bfloat16_takes_its_own_type(net, x, tmp_path):
    path = exported(net.bfloat16().float(), (x,), tmp_path / "net.onnx")
    passes(path, net.bfloat16(), x.bfloat16())


def test_an_input_that_the_export_lacks_fails_only_if_it_matters(x, tmp_path):
    class Masked(nn.Module):
        def __init__(self, masks):
            super().__init__()
            self.masks = masks

        def forward(self, x, mask, y):
            return (x * mask if self.masks else x) - y

    args = (x, torch.ones(3, 4), x * 3)
    path = exported(Masked(masks=False), args, tmp_path / "net.onnx", input_names=["a", "b", "c"])
    passes(path, Masked(masks=False), args)
    run = checked(path, Masked(masks=True), args)
    assert run.outcome == "mismatch"
    assert "'mask'" in run.message


def test_the_fused_shortcut_of_a_transformer_is_no_mismatch(tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)

    net, args = Encoder(), (torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]]))
    passes(exported(net, args, tmp_path / "net.onnx"), net, args)


def test_an_exception_counts_only_on_the_users_own_inputs(net, x, one):
    def picky(given):
        if not torch.equal(given.float(), x):
            raise ValueError("not my example")
        return net(given)

    assert checked(one, picky, x).outcome in ("pass", "inconclusive")
    run = checked(one, picky, x * 2)
    assert run.outcome == "error"
    assert "ValueError: not my example" in run.message
    assert net.training


def test_a_module_that_hangs_is_stopped_and_restored(net, x, one):
    def hangs(x):
        while True:
            net(x)

    run = checked(one, hangs, x, Options(time=0, timeout=1))
    assert "time limit" in run.message
    assert net.training


@pytest.mark.parametrize(
    ("module", "inputs", "word"),
    [
        (Net, (), "class"),
        ({"weight": 1}, (), "dict"),
        (lambda x, mask: x, (), "mask"),
        (lambda x: "text", (), "str"),
        (lambda x: x, {"nonsense": np.ones(1)}, "nonsense"),
        (lambda x: x, 3, "inputs"),
        (nn.LazyLinear(4), (), "weight"),
    ],
)
def test_bad_arguments_are_named(module, inputs, word, one):
    with pytest.raises(InputError, match=word):
        checked(one, module, inputs)


def test_the_file_for_a_module_is_of_no_use_elsewhere(one, tmp_path):
    (tmp_path / "Net.module").write_text("0" * 32)
    with pytest.raises(InputError, match="Python process"):
        checked(one, tmp_path / "Net.module")
    assert "pytorch" not in {target.runtime for target in known_targets()}


def test_torch_is_not_imported_for_arrays(one):
    code = (
        "import sys, numpy, normcheck; options = normcheck.Options(time=0);"
        f"normcheck.verify({str(one)!r}, 'onnx:cpu', inputs=numpy.ones((1, 4), 'f'), options=options);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
