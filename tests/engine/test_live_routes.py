"""A live module shows the sizes and branches that tracing froze, given no more than the example that was traced."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from normcheck import Options, Run, verify

torch = pytest.importorskip("torch")
WINDOW = 40


class Net(torch.nn.Module):
    """A layer, and then the code under test, which gets its output and the net's inputs."""

    def __init__(self, code: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.code = torch.nn.Linear(4, 4), code

    def forward(self, x: Any, mask: Any) -> Any:
        return self.code(self.layer(x) * (mask[..., None] + 0.5), x, mask)


def checked(code: Callable[..., Any], folder: Path, *more: Any, free: bool = True, given: bool = True) -> Run:
    torch.manual_seed(0)
    net, example = Net(code), (torch.rand(2, 8, 4), torch.ones(2, 8, dtype=torch.int64))
    axes = {name: {0: "batch", 1: "length"} for name in ("x", "mask")} if free else None
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, example, folder / "net.onnx", dynamo=False, input_names=["x", "mask"], dynamic_axes=axes)
    inputs, options = [example, *more] if given else (), Options(time=0, diagnose=False)
    return verify(folder / "net.onnx", "onnxruntime:cpu", reference_model=net, inputs=inputs, options=options).runs[0]


def stored_peak(y: Any, x: Any, mask: Any) -> Any:
    peak = x.abs().max().item()
    if mask is not None and peak > 5000:
        return y / 2
    return y


def until_small(y: Any, x: Any, mask: Any) -> Any:
    while y.abs().max() > 0.1:
        y = y / 2
    return y


def is_loud(x: Any) -> bool:
    return x.max().item() > 30


def unpacked_size(y: Any, x: Any, mask: Any) -> Any:
    _, length, _ = x.shape
    if length > 5 * WINDOW:
        y = y.flip(1)
    return y


FROZEN_SIZES = {
    "view": lambda y, x, mask: y.view(int(y.shape[0]), -1),
    "view before a layer": lambda y, x, mask: y.view(int(y.shape[0]), -1, 4) + x,
    "len": lambda y, x, mask: y.sum(1) / len(y[0]),
    "loop": lambda y, x, mask: sum(y[:, step] for step in range(y.shape[1])),
}
BRANCHES_ON_SIZES = {
    "longer": lambda y, x, mask: y * 2 if x.shape[1] > 16 else y,
    "much longer": lambda y, x, mask: y * 2 if x.size(1) >= 1000 else y,
    "one sample": lambda y, x, mask: y * 2 if len(x) == 1 else y,
    "one length": lambda y, x, mask: y * 2 if x.shape[1] == WINDOW else y,
    "elements": lambda y, x, mask: y * 2 if x.numel() > 3000 else y,
    "both sizes": lambda y, x, mask: y * 2 if x.shape[0] > 30 and x.shape[1] > 30 else y,
    "min": lambda y, x, mask: y[:, : min(x.shape[1], WINDOW)],
    "variable": unpacked_size,
}
BRANCHES_ON_VALUES = {
    "sum": lambda y, x, mask: y * 2 if x.sum() > 0 else y,
    "peak": lambda y, x, mask: y / 2 if x.abs().max() > 10 else y,
    "inner tensor": lambda y, x, mask: y / 2 if y.std() > 300 else y,
    "mask": lambda y, x, mask: y if mask.all() else y * mask[..., None],
    "count": lambda y, x, mask: y / mask[0].sum().item(),
    "both inputs": lambda y, x, mask: y * 2 if x.mean() < 0 and not mask.all() else y,
    "one value": lambda y, x, mask: y * 2 if (x == 42).any() else y,
    "in a helper": lambda y, x, mask: y * 2 if is_loud(x) else y,
    "variable": stored_peak,
    "loop": until_small,
}


@pytest.mark.parametrize("name", FROZEN_SIZES)
def test_a_frozen_size_fails(name: str, tmp_path: Path) -> None:
    run = checked(FROZEN_SIZES[name], tmp_path)
    assert run.outcome in ("mismatch", "crash"), run.message


@pytest.mark.parametrize("name", BRANCHES_ON_SIZES)
def test_a_frozen_branch_on_a_size_is_a_mismatch(name: str, tmp_path: Path) -> None:
    run = checked(BRANCHES_ON_SIZES[name], tmp_path)
    assert run.outcome == "mismatch", run.message


@pytest.mark.parametrize("name", BRANCHES_ON_VALUES)
def test_a_frozen_branch_on_values_is_a_mismatch(name: str, tmp_path: Path) -> None:
    run = checked(BRANCHES_ON_VALUES[name], tmp_path, free=False)
    assert run.outcome == "mismatch", run.message


def test_generated_inputs_find_a_branch_too_and_the_set_names_its_line(tmp_path: Path) -> None:
    code = BRANCHES_ON_VALUES["peak"]
    run = checked(code, tmp_path, given=False)
    assert run.outcome == "mismatch"
    assert f"test_live_routes.py:{code.__code__.co_firstlineno}" in (run.message or "")


def guarded(y: Any, x: Any, mask: Any) -> Any:
    assert x.shape[1] <= 64, "too long"
    assert (y.exp() > 0).all()
    if x.min() < -5:
        raise ValueError("out of range")
    if torch.isnan(y).any() or not torch.isfinite(x).all():
        y = torch.nan_to_num(y)
    if y.square().min().item() < 0:
        print("impossible")
    return y


def test_checks_that_change_no_answer_pass(tmp_path: Path) -> None:
    run = checked(guarded, tmp_path)
    assert run.outcome == "pass", run.message


def test_a_shortcut_passes_if_its_sides_agree(tmp_path: Path) -> None:
    run = checked(lambda y, x, mask: y * mask[..., None] if mask.any() else torch.zeros_like(y), tmp_path, free=False)
    assert run.outcome == "pass", run.message
    assert any(one.label.startswith("other way") for one in run.input_sets)


def test_a_side_that_no_input_takes_is_inconclusive_until_one_is_given(tmp_path: Path) -> None:
    def code(y: Any, x: Any, mask: Any) -> Any:
        return y * 2 if (x[0, 0] - torch.arange(4)).abs().max() < 0.001 else y

    run = checked(code, tmp_path, free=False)
    assert run.outcome == "inconclusive"
    assert f"test_live_routes.py:{code.__code__.co_firstlineno + 1}" in (run.message or "")
    other = (torch.arange(4.0).expand(2, 8, 4), torch.ones(2, 8, dtype=torch.int64))
    assert checked(code, tmp_path, other, free=False).outcome == "mismatch"


def test_a_module_without_branches_is_followed_once(tmp_path: Path) -> None:
    traced = []

    def code(y: Any, x: Any, mask: Any) -> Any:
        traced.append("normcheck" in getattr(sys.gettrace(), "__module__", ""))
        return y

    assert checked(code, tmp_path).outcome == "pass"
    assert sum(traced) == 1
