"""An export against its `.pt2`: faithful ones pass with no flags, and wrong ones are a mismatch."""

import copy

import numpy as np
import onnx
import openvino
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from normcheck import Options, verify
from support.pt2_models import Net, save, torch, traced
from support.running import plan_of

Dim, nn = torch.export.Dim, torch.nn
NAMES = {"input_names": ["ids", "mask"], "dynamic_axes": {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}}
TOKENS = (torch.ones(2, 6, dtype=torch.int64), torch.tensor([[1] * 6, [1] * 4 + [0] * 2]))


def against(original, model, target="onnxruntime:cpu", inputs=(), **options):
    options = Options(time=0, diagnose=False, **options)
    return verify(model, target, inputs=inputs, reference_model=original, options=options).runs[0]


def pairs_of(original, model):
    pairing = plan_of(model, "onnx:cpu", {"reference_model": original}).pairing
    return {name: its.name for name, its in (pairing.inputs | pairing.outputs).items()}, pairing.faults


def encode(self, ids, mask):
    x = self.norm(self.table(ids) / 20)
    keep = mask[:, None, None].bool() if self.masks else None
    for mix, out in zip(self.mixes, self.outs, strict=True):
        attended = nn.functional.scaled_dot_product_attention(*mix(x)[:, None].chunk(3, -1), keep)[:, 0]
        x = self.norm(x + self.drop(out(nn.functional.gelu(attended))))
    return x


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    mixes, outs = (nn.ModuleList(nn.Linear(32, width) for _ in range(2)) for width in (96, 32))
    parts = {"table": nn.Embedding(50, 32), "norm": nn.LayerNorm(32, eps=1e-12), "drop": nn.Dropout(0.1)}
    return Net(encode, mixes=mixes, outs=outs, masks=True, **parts)


@pytest.fixture(scope="module")
def original(encoder, tmp_path_factory):
    free = {0: Dim("batch", max=8), 1: Dim("length", max=12)}
    return save(tmp_path_factory.mktemp("encoder") / "encoder.pt2", encoder, *TOKENS, free=(free, free))


def changed(encoder, **parts):
    other = Net(encode, **copy.deepcopy(dict(encoder.named_children())), masks=True)
    for name, part in parts.items():
        setattr(other, name, part)
    return other


def test_both_onnx_exporters_pass_on_floors(encoder, original, tmp_path):
    pytest.importorskip("onnxscript")
    torch.onnx.export(torch.export.load(original), f=tmp_path / "dynamo.onnx", verbose=False)
    for model in (tmp_path / "dynamo.onnx", traced(tmp_path / "traced.onnx", encoder, *TOKENS, **NAMES)):
        run = against(original, model)
        assert run.outcome == "pass", run.message
        assert 0 < run.worst_norms().floors < 100
        assert "resized" in [one.label for one in run.input_sets]


def test_sixteen_bits_pass_and_a_dropped_bias_does_not(encoder, original, tmp_path):
    wrong = changed(encoder)
    wrong.outs[1].bias = None
    for name, module, outcome in (("right", encoder, "pass"), ("wrong", wrong, "mismatch")):
        openvino.save_model(openvino.convert_model(module, example_input=TOKENS), tmp_path / f"{name}.xml")
        run = against(original, tmp_path / f"{name}.xml", "openvino:cpu")
        assert run.outcome == outcome, run.message
        assert run.worst_norms().linf > 1e-4
    whole = onnx.load(traced(tmp_path / "n.onnx", encoder, *TOKENS, **NAMES))
    onnx.save(convert_float_to_float16(whole, keep_io_types=True), tmp_path / "half.onnx")
    run = against(original, tmp_path / "half.onnx")
    assert run.outcome == "pass", run.message


def test_a_wrong_epsilon_fails(encoder, original, tmp_path):
    model = traced(tmp_path / "n.onnx", changed(encoder, norm=nn.LayerNorm(32, eps=1e-5)), *TOKENS, **NAMES)
    assert against(original, model).outcome == "mismatch"


def test_a_lost_mask_is_a_mismatch_that_names_it(encoder, original, tmp_path):
    model = traced(tmp_path / "n.onnx", changed(encoder, masks=False), *TOKENS, **NAMES)
    assert len(onnx.load(model).graph.input) == 1
    for inputs in ((), {"ids": TOKENS[0].numpy(), "mask": np.ones((2, 6), np.int64)}):
        run = against(original, model, inputs=inputs)
        assert run.outcome == "mismatch"
        assert "'mask'" in run.message


def test_a_mask_that_is_taken_but_ignored_shows_under_any_name(encoder, original, tmp_path):
    net = Net(lambda self, a, b: self.inner(a, b.clamp(min=1)), inner=encoder)
    run = against(original, traced(tmp_path / "n.onnx", net, *TOKENS))
    assert run.outcome == "mismatch"
    assert run.worst_norms().floors > 100


def test_dropout_that_only_the_export_has_is_a_mismatch(encoder, original, tmp_path):
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    run = against(original, traced(tmp_path / "n.onnx", changed(encoder), *TOKENS, **NAMES, **training))
    assert run.outcome == "mismatch"
    assert "Dropout" in run.message


def test_dropout_that_drops_nothing_is_no_fault(tmp_path):
    net, x = nn.Sequential(nn.Tanh(), nn.Dropout(0.0)).eval(), torch.ones(3)
    model = traced(tmp_path / "n.onnx", net, x, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    assert "Dropout" in [node.op_type for node in onnx.load(model).graph.node]
    assert pairs_of(save(tmp_path / "n.pt2", net, x), model)[1] == ()


def test_an_input_that_neither_model_uses_may_be_dropped(tmp_path):
    net, inputs = Net(lambda self, a, idle, b: a - b * 2), [torch.ones(3, 4) for _ in range(3)]
    rows = {0: Dim("rows")}
    original = save(tmp_path / "n.pt2", net, *inputs, free=(rows,) * 3)
    run = against(original, traced(tmp_path / "n.onnx", net, *inputs))
    assert run.outcome == "pass", run.message


@pytest.mark.parametrize("columns", [4, 2])
def test_outputs_in_another_order_are_a_mismatch(tmp_path, columns):
    x = torch.ones(3, 4)
    original = save(tmp_path / "n.pt2", Net(lambda self, x: (x.sin(), x[:, :columns].cos())), x)
    # The names are those that the original's exporter made up, and must not put the order right.
    swapped = Net(lambda self, x: (x[:, :columns].cos(), x.sin()))
    run = against(original, traced(tmp_path / "n.onnx", swapped, x, output_names=["cos", "sin"]))
    assert run.outcome == "mismatch"
    assert "another order" in run.message


def test_only_names_that_a_user_chose_outweigh_the_order(tmp_path):
    x, y = torch.ones(3, 4), torch.ones(3, 5)
    net = Net(lambda self, a, b: {"big": b.sin(), "small": a.cos()})
    original = save(tmp_path / "n.pt2", net, x, y)
    other = Net(lambda self, b, a: (a.cos(), b.sin()))
    named = traced(tmp_path / "named.onnx", other, y, x, input_names=["b", "a"], output_names=["small", "big"])
    assert pairs_of(original, named) == ({name: name for name in ("a", "b", "big", "small")}, ())
    chance = traced(tmp_path / "chance.onnx", net, x, y, input_names=["b", "c"], output_names=["small", "sin"])
    assert pairs_of(original, chance) == ({"b": "a", "c": "b", "small": "big", "sin": "small"}, ())
    _, [fault] = pairs_of(original, traced(tmp_path / "crossed.onnx", net, x, y, input_names=["b", "a"]))
    assert "another order" in fault


def test_an_ir_whose_outputs_have_no_names_passes(tmp_path):
    net, x = Net(lambda self, x: (*x.sin().chunk(2, 1), x.cos())), torch.ones(3, 4)
    model = openvino.convert_model(net, example_input=x)
    for output in model.outputs:
        output.get_node().input_value(0).get_tensor().set_names(set())
        output.get_tensor().set_names(set())
    openvino.save_model(model, tmp_path / "n.xml")
    run = against(save(tmp_path / "n.pt2", net, x), tmp_path / "n.xml", "openvino:cpu")
    assert run.outcome == "pass", run.message
