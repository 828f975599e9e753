"""What is read from a `.pt2` without torch, and the inputs that are generated for it."""

import json
import pickle
import subprocess
import sys
from collections import namedtuple
from zipfile import ZipFile

import numpy as np
import pytest

from normcheck import InputError
from normcheck.formats import read_model
from normcheck.runtimes.torch import formulas
from normcheck.sandbox import host
from normcheck.tensors import variants
from support.pt2_models import Net, edited, save, torch, traced
from support.running import cli, plan_of

Dim, nn = torch.export.Dim, torch.nn
Pair = namedtuple("Pair", "first second")


def info_of(path):
    return read_model(path.name, path)[1]


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    def forward(self, ids, more, times, *, keep):
        self.calls.add_(1)
        more["wide"].mul_(2)
        hidden = self.table(ids + 2).masked_fill(keep[..., None] == 0, 0) * times
        return {"hidden": hidden, "rest": (more["wide"].sum() + more["list"][1].sum() + self.calls, None)}

    batch, length = Dim("batch", min=3, max=6), Dim("length", max=9)
    more = {"wide": torch.ones(8), "list": [torch.ones(2), torch.ones(10)]}
    free = {"wide": {0: 2 * batch}, "list": [None, {0: length + 1}]}
    program = torch.export.export(
        Net(forward, table=nn.Embedding(7, 4), calls=torch.zeros(1)),
        (torch.ones(4, 9, dtype=torch.int64), more, 3),
        {"keep": torch.ones(4, 9, dtype=torch.int64)},
        dynamic_shapes={"ids": {0: batch, 1: length}, "more": free, "times": None, "keep": {0: batch, 1: length}},
    )
    path = tmp_path_factory.mktemp("nested") / "nested.pt2"
    # This form returns what it changes, beside the user's outputs.
    torch.export.save(program.run_decompositions({}), path)
    return path


def test_the_signature_has_only_the_users_tensors_in_the_exporters_order(nested):
    info = info_of(nested)
    batch, length = info.signature.inputs[0].shape
    assert [(one.name, one.shape) for one in info.signature.inputs] == [
        ("ids", (batch, length)),
        ("more_wide", (f"2 * {batch}",)),
        ("more_list_0", (2,)),
        ("more_list_1", (f"{length} + 1",)),
        ("keep", (batch, length)),
    ]
    hidden, rest = info.signature.outputs
    assert (hidden.name, hidden.shape, rest.shape) == ("hidden", (batch, length, 4), (1,))
    assert info.invented_names == {rest.name}
    assert info.unused_inputs == {"more_list_0"}
    assert info.size_ranges == {batch: (3, 6), length: (0, 9)}
    assert (info.traced_sizes[batch], info.traced_sizes[length]) == (4, 9)


def test_inspect_shows_the_ranges_and_imports_no_torch(nested):
    code = "import sys, normcheck_cli.main as m\ntry: m.main()\nfinally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, "inspect", nested], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 to 6, traced at 4" in done.stdout
    sizes = json.loads(cli("inspect", nested, "--json", "-").stdout)["free_sizes"]
    assert [(one["min"], one["max"], one["traced"]) for one in sizes] == [(3, 6, 4), (0, 9, 9)]


def test_every_generated_size_is_within_its_range_and_obeys_its_formula(nested):
    [drawer] = plan_of(nested, "torch:cpu").drawers
    first = drawer.first
    resized = [variants.resized(drawer, first, way) for way in variants.resizings(drawer, first)]
    seen = set()
    for recipe in (first, *resized, *variants.other_sizes(drawer, first)):
        inputs = drawer.draw(recipe)
        batch, length = inputs["ids"].shape
        assert 3 <= batch <= 6
        assert length <= 9
        assert (len(inputs["more_wide"]), len(inputs["more_list_1"])) == (2 * batch, length + 1)
        assert inputs["keep"].shape == (batch, length)
        assert 0 <= inputs["ids"].min() <= inputs["ids"].max() <= 4
        seen.add((batch, length))
    assert len({batch for batch, _ in seen}) > 1 < len({length for _, length in seen})
    assert set(drawer.draw(first)["keep"].flat) == {0, 1}


def test_a_shape_and_a_sweep_carry_the_sizes_that_follow_from_them(nested):
    plan = plan_of(nested, "torch:cpu", shapes={"more_wide": [10]}, sweep=[{"batch": [3]}, {"ids": [6, 2]}])
    found = [(one.shapes["keep"], *one.shapes["more_wide"], *one.shapes["more_list_1"]) for one in (plan, *plan.sweep)]
    assert found == [((5, 9), 10, 10), ((3, 9), 6, 10), ((6, 2), 12, 3)]


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"shapes": {"ids": [7, 4]}}, "3 to 6"),
        ({"shapes": {"ids": [2, 4]}}, "3 to 6"),
        ({"shapes": {"more_wide": [7]}}, "cannot be 7"),
        ({"shapes": {"ids": [4, 4], "more_wide": [6]}}, "cannot be 6"),
        ({"sweep": [{"batch": [8]}]}, "3 to 6"),
    ],
)
def test_a_size_that_the_export_ruled_out_is_refused(nested, options, word):
    with pytest.raises(InputError, match=word):
        plan_of(nested, "torch:cpu", **options)


def test_an_export_with_other_names_for_its_axes_gets_the_originals_sizes(tmp_path):
    net, inputs = Net(lambda self, a, b: a.sum(1) + b.view(-1, 2).sum(1)), (torch.ones(5, 3), torch.ones(10))
    rows = Dim("rows", min=4, max=7)
    original = {"reference_model": save(tmp_path / "n.pt2", net, *inputs, free=({0: rows}, {0: 2 * rows}))}
    axes = {"p": {0: "n", 1: "width"}, "q": {0: "m"}}
    model = traced(tmp_path / "n.onnx", net, *inputs, input_names=["p", "q"], dynamic_axes=axes)

    assert plan_of(model, "onnx:cpu", original).shapes == {"p": (5, 3), "q": (10,)}
    plan = plan_of(model, "onnx:cpu", original, shapes={"n": [6]}, sweep=[{"m": [8]}])
    assert [plan.shapes, plan.sweep[0].shapes] == [{"p": (6, 3), "q": (12,)}, {"p": (4, 3), "q": (8,)}]
    for shapes, word in (({"n": [9]}, "4 to 7"), ({"width": [4]}, "only 3"), ({"p": [5, 4]}, "same inputs")):
        with pytest.raises(InputError, match=word):
            plan_of(model, "onnx:cpu", original, shapes=shapes)


def test_a_mask_that_marks_padding_is_known_by_its_use(tmp_path):
    net = Net(lambda self, x, m: self.attend(x, x, x, m)[0], attend=nn.MultiheadAttention(4, 1, batch_first=True))
    path = save(tmp_path / "n.pt2", net, torch.ones(2, 6, 4), torch.zeros(2, 6, dtype=torch.bool))
    mask = plan_of(path, "torch:cpu").first_sample().inputs["m"]
    assert mask.any()
    assert not mask[:, 0].any()


def test_a_boolean_mask_of_unknown_meaning_has_no_row_that_may_be_all_padding(tmp_path):
    net = Net(lambda self, x, mask: torch.where(mask, -torch.inf, x).softmax(-1))
    path = save(tmp_path / "n.pt2", net, torch.ones(3, 6), torch.zeros(3, 6, dtype=torch.bool))
    mask = plan_of(path, "torch:cpu").first_sample().inputs["mask"]
    assert (mask.any(1) & ~mask.all(1)).all()


def test_what_is_written_in_place_or_in_a_body_counts_as_used(tmp_path):
    def forward(self, x, part, shape):
        whole = torch.zeros_like(shape)
        whole[:2].copy_(part)
        with torch.no_grad():
            return Pair(whole, self.table(x))

    net = Net(forward, table=nn.Embedding(3, 2))
    torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")
    info = info_of(save(tmp_path / "n.pt2", net, torch.ones(2, dtype=torch.int64), torch.ones(2), torch.ones(4)))
    assert (info.unused_inputs, info.roles["x"].table_size) == ({"shape"}, 3)
    assert [one.name for one in info.signature.outputs] == ["first", "second"]


def test_a_size_is_never_run_as_code(tmp_path):
    path = save(tmp_path / "n.pt2", Net(lambda self, x: x + 1), torch.ones(3), free=({0: Dim("n")},))
    edited(path, lambda text: text.replace("Symbol(", f"open('{tmp_path}/ran', 'w') and Symbol("))
    assert info_of(path).signature.inputs[0].shape == (None,)
    assert not (tmp_path / "ran").exists()
    for text in ("__import__('os').getpid()", "9 ** 9 ** 9", "(1).real", "1 // 0", "s0"):
        with pytest.raises(ValueError, match=r"arithmetic|no value"):
            formulas.evaluate(text, {})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["net.pt", "net.pth", "net.ckpt", "old.pt", "plain.pth", "model.bin", "net.pt2"])
def test_a_pickle_is_refused_unopened_with_the_line_that_makes_a_pt2(tmp_path, name):
    path, trap = tmp_path / name, Trap(tmp_path / "ran")
    if name == "plain.pth":
        path.write_bytes(pickle.dumps(trap))
    else:
        torch.save(trap, path, _use_new_zipfile_serialization=name not in ("old.pt", "model.bin"))
    with pytest.raises(InputError, match=r"torch\.export\.save\(torch\.export\.export\("):
        info_of(path)
    assert not trap.path.exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused_by_name(tmp_path):
    torch.jit.trace(nn.ReLU(), torch.ones(1)).save(tmp_path / "net.pt")
    with pytest.raises(InputError, match=r"TorchScript.*torch\.export\.save"):
        info_of(tmp_path / "net.pt")


@pytest.mark.parametrize(
    ("files", "word"),
    [
        ({"n/archive_format": "pt2", "n/data/aotinductor/model/kernel.so": ""}, "AOTInductor"),
        ({"serialized_exported_program.json": "{}", "version": "8.2"}, "2.7 or older"),
        ({"n/models/model.json": '{"schema_version": {"major": 9}, "torch_version": "3.1"}'}, "torch 3.1"),
        ({"n/models/model.json": '{"schema_ver'}, "truncated"),
        ({"readme": ""}, "not a readable"),
    ],
)
def test_an_archive_that_cannot_be_read_says_why(tmp_path, files, word):
    with ZipFile(tmp_path / "n.pt2", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    with pytest.raises(InputError, match=word):
        info_of(tmp_path / "n.pt2")


def test_without_torch_the_message_gives_the_install_line(tmp_path, monkeypatch):
    net, x = nn.ReLU(), torch.ones(2)
    original, model = save(tmp_path / "n.pt2", net, x), traced(tmp_path / "n.onnx", net, x)
    monkeypatch.setattr(host, "find_spec", lambda name: None if name == "torch" else np)
    for arguments in ((original, "torch:cpu"), (model, "onnx:cpu", {"reference_model": original})):
        with pytest.raises(InputError, match=r"pip install .*\[torch\]"):
            plan_of(*arguments)
