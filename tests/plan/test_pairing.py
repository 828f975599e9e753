"""How a model's tensors pair with its original's."""

import numpy as np
import pytest

from normcheck import InputError, Options
from normcheck.plan import make_plan
from normcheck.plan.matching import match
from normcheck.plan.request import make_request
from normcheck.signature import TensorInfo
from support import models

KERNEL = {"w": np.ones((4, 4, 1, 1), np.float32)}


def planned(tmp_path, model, original, weights=None, **options):
    model, original = (models.save(tmp_path / f"{n}.onnx", text, weights) for n, text in enumerate((model, original)))
    job = make_request(model, ["onnxruntime:cpu"], Options(**options), reference_model=original)
    return make_plan(job.spec, job.locate)


def infos(**shapes):
    return [TensorInfo(name, "float32", shape) for name, shape in shapes.items()]


@pytest.mark.parametrize(
    ("ours", "pairs", "unsure"),
    [
        ({"b": (2,), "a": (2,)}, "ba", []),
        ({"serving_default_b:0": (2,), "serving_default_a:0": (2,)}, "ba", []),
        ({"p": (2,), "a": (2,)}, "ba", []),
        ({"p": (2,), "q": (2,)}, "ab", ["p"]),
        ({"PartitionedCall:1": (2,), "PartitionedCall:0": (2,)}, "ba", ["PartitionedCall:0"]),
    ],
)
def test_names_decide_before_order(ours, pairs, unsure):
    found, guessed = match(infos(**ours), infos(a=(2,), b=(2,)))
    assert ("".join(found[name].name for name in ours), guessed[:1]) == (pairs, unsure)


def test_shapes_decide_where_names_do_not():
    found, guessed = match(infos(p=(1, 10), q=(1, 8, 6, 3)), infos(a=("n", 3, 8, 6), b=("n", 10)))
    assert (found["p"].name, found["q"].name, guessed) == ("b", "a", [])


@pytest.mark.parametrize(
    ("ours", "theirs", "axes"),
    [
        ("1,9,3", "1,3,9", (0, 2, 1)),
        ("1,8,6,3", "n,3,h,w", (0, 3, 1, 2)),
        ("n,3,h,w", "n,h,w,3", (0, 2, 3, 1)),
        ("1,5,8,6,3", "1,3,5,8,6", (0, 4, 1, 2, 3)),
        ("1,8,8", "1,8,8", None),
        ("1,3,8,8", "a,b,c,d", None),
    ],
)
def test_tensors_go_to_the_originals_layout_and_back(tmp_path, ours, theirs, axes):
    plan = planned(
        tmp_path,
        f"(float[{ours}] p) => (float[{ours}] q) {{ q = Neg(p) }}",
        f"(float[{theirs}] x) => (float[{theirs}] y) {{ y = Neg(x) }}",
    )
    given = plan.first_sample().inputs["p"]
    fed = plan.to_reference({"p": given})["x"]
    np.testing.assert_array_equal(fed, given.transpose(axes) if axes else given)
    np.testing.assert_array_equal(plan.from_reference({"y": -fed})["q"], -given)


def test_with_all_sizes_equal_the_convolutions_show_the_layout(tmp_path):
    last = "t = Transpose<perm=[0,3,1,2]>(x) \n c = Conv(t, w) \n r = Relu(c) \n y = Transpose<perm=[0,2,3,1]>(r)"
    signature = "(float[1,4,4,4] x) => (float[1,4,4,4] y)"
    plan = planned(tmp_path, f"{signature} {{ {last} }}", f"{signature} {{ c = Conv(x, w) \n y = Relu(c) }}", KERNEL)
    assert plan.pairing.inputs["x"].axes == plan.pairing.outputs["y"].axes == (0, 3, 1, 2)


def test_a_transposed_output_alone_is_no_change_of_layout(tmp_path):
    plan = planned(
        tmp_path,
        "(float[1,3,9] x) => (float[1,9,3] y) { y = Transpose<perm=[0,2,1]>(x) }",
        "(float[1,3,9] x) => (float[1,3,9] y) { y = Identity(x) }",
    )
    assert plan.pairing.is_plain


def test_sizes_that_only_the_original_fixes_are_taken_from_it(tmp_path):
    plan = planned(
        tmp_path,
        "(float[n,h,w,3] p) => (float[n,h,w,3] q) { q = Neg(p) }",
        "(float[1,3,8,6] x) => (float[1,3,8,6] y) { y = Neg(x) }",
    )
    assert plan.shapes == {"p": (1, 8, 6, 3)}


def test_narrowed_integers_are_widened_for_the_original_and_other_types_refused(tmp_path):
    text = "(TYPE[4] x) => (TYPE[4] y) { y = Abs(x) }"
    plan = planned(tmp_path, text.replace("TYPE", "int32"), text.replace("TYPE", "int64"))
    assert plan.to_reference(plan.first_sample().inputs)["x"].dtype == np.int64
    with pytest.raises(InputError, match="uint8"):
        planned(tmp_path, text.replace("TYPE", "uint8"), text.replace("TYPE", "float"))


ORIGINAL = "(float[2,4] x) => (float[2,4] p) { logits = Neg(x) \n p = Softmax(logits) }"


@pytest.mark.parametrize(("outputs", "theirs"), [([], "p"), (["logits"], "logits")])
def test_an_inner_tensor_stands_in_only_on_request(tmp_path, outputs, theirs):
    plan = planned(tmp_path, "(float[2,4] x) => (float[2,4] logits) { logits = Neg(x) }", ORIGINAL, outputs=outputs)
    assert plan.reference_names == {"logits": theirs}


def test_an_output_to_spare_pairs_with_an_inner_tensor_or_is_refused(tmp_path):
    model = "(float[2,4] x) => (float[2,4] logits, float[2,4] q) { logits = Neg(x) \n q = Softmax(logits) }"
    assert planned(tmp_path, model, ORIGINAL).reference_names == {"logits": "logits", "q": "p"}
    with pytest.raises(InputError, match="--output"):
        planned(tmp_path, model.replace("logits", "other"), ORIGINAL)
