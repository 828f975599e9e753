"""The module and the line that a diagnosis names, for live modules in the styles that people write."""

import copy
import warnings

import pytest

from normcheck import Options, verify

torch = pytest.importorskip("torch")
nn = torch.nn


class Residual(nn.Module):
    adds = True

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5), nn.ReLU()

    def forward(self, x):
        y = self.norm(self.conv(self.relu(x)))
        return self.relu(y + x if self.adds else y)


class Attention(nn.Module):
    masks = True

    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        mask = torch.ones(5, 5).triu(1).bool() if self.masks else None
        return self.heads(x, x, x, attn_mask=mask, need_weights=False)[0]


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        if x.isnan().any():
            raise ValueError
        return self.norm(x)


class Asserting(nn.Module):
    alpha = 1.0

    def forward(self, x):
        assert x.isfinite().all()
        return nn.functional.elu(x, self.alpha)


class Sharp(nn.Module):
    scale = 20.0

    def forward(self, x):
        x = (x - x.mean(1, keepdim=True))[:, None]
        return nn.functional.scaled_dot_product_attention(x, x, x, scale=self.scale).sin()


class Scaled(nn.Module):
    def forward(self, x):
        return x / x.abs().max().item()


class Unrolled(nn.Module):
    def forward(self, x):
        state = x[:, 0]
        for step in range(1, x.shape[1]):
            state = torch.tanh(state + x[:, step])
        return state


def around(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 3)).eval()


def changed(module, path, **values):
    module = copy.deepcopy(module)
    vars(module.get_submodule(path)).update(values)
    return module


@pytest.fixture
def diagnosed(tmp_path):
    def diagnose(exported, original, **options):
        path = tmp_path / "net.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(exported, (torch.randn(2, 5, 8),), path, dynamo=False, input_names=["x"], **options)
        return verify(path, "onnxruntime:cpu", reference_model=original, options=Options(time=0)).runs[0].diagnosis

    return diagnose


def test_a_lost_sum_is_put_in_its_block_and_not_in_the_next_module(diagnosed):
    module = around(Residual())
    found = diagnosed(changed(module, "1", adds=False), module)
    assert (found.module, "y + x" in found.source) == ("1", True)


def test_a_convolutions_fault_is_not_put_in_the_norm_that_was_folded_into_it(diagnosed):
    module = around(Residual())
    assert diagnosed(changed(module, "1.conv", dilation=(2,), padding=(2,)), module).module == "1.conv"


def test_a_lost_mask_is_found_inside_torchs_own_attention(diagnosed):
    module = around(Attention())
    found = diagnosed(changed(module, "1", masks=False), module)
    assert (found.module, found.tensor.counterpart) == ("1.heads", "scaled_dot_product_attention")


def test_a_check_of_the_input_is_not_taken_for_a_frozen_branch(diagnosed):
    module = around(Guarded())
    found = diagnosed(changed(module, "1.norm", eps=1e-2), module)
    assert (found.module, "branch" in found.message) == ("1.norm", False)


def test_an_assertion_is_not_taken_for_a_frozen_branch(diagnosed):
    module = around(Asserting())
    found = diagnosed(changed(module, "1", alpha=0.5), module)
    assert ("elu(" in found.source, "branch" in found.message) == (True, False)


def test_attention_that_is_far_off_is_compared_at_its_end(diagnosed):
    module = around(Sharp())
    found = diagnosed(changed(module, "1", scale=0.01), module)
    assert [one.operator for one in found.details][-2:] == ["Softmax", "MatMul"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_norm_that_an_ir_has_as_a_convolution_and_a_sum(tmp_path):
    import openvino

    module, x = around(Residual()), torch.randn(2, 5, 8)
    openvino.save_model(openvino.convert_model(changed(module, "1.norm", eps=0.5), example_input=x), tmp_path / "m.xml")
    [run] = verify(tmp_path / "m.xml", "openvino:cpu", reference_model=module, inputs=x, options=Options(time=0)).runs
    assert run.diagnosis.module == "1.norm"


def test_a_frozen_value_is_not_called_a_branch(diagnosed):
    module = around(Scaled())
    found = diagnosed(module, module)
    assert (found.module, "item()" in found.source, "branch" in found.message) == ("1", True, False)


def test_an_unrolled_loop_gives_its_length(diagnosed):
    module = around(Unrolled())
    found = diagnosed(module, module, dynamic_axes={"x": {0: "batch", 1: "steps"}})
    assert (found.module, "is right where steps is 5, and" in found.message) == ("1", True)


def test_an_export_of_a_wrapper_gets_the_originals_path(diagnosed):
    module = around(nn.LayerNorm(8))
    wrapper = nn.Sequential()
    wrapper.model = changed(module, "1", eps=1e-2)
    found = diagnosed(wrapper, module)
    assert (found.module, "branch" in found.message) == ("1", False)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("whole", [True, False])
def test_tensors_are_followed_through_torchscript(whole, diagnosed):
    module = around(nn.Tanh(), nn.LayerNorm(8))
    original = torch.jit.script(module) if whole else nn.Sequential(torch.jit.script(module[0]), *module[1:])
    found = diagnosed(changed(module, "2", eps=1e-2), original)
    assert (found.module, found.nodes) == ("2", ["/2/LayerNormalization"])
