"""Sizes and values that follow from a model's graph. ONNX Runtime must take them as they are first drawn."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from normcheck import InputError, Options
from normcheck.plan import make_plan
from normcheck.plan.request import make_request
from support import models


def first_inputs(model, given=(), **options):
    job = make_request(model, ["onnx:cpu"], Options(**options), inputs=given)
    return make_plan(job.spec, job.locate).first_sample().inputs


@pytest.fixture
def drawn(tmp_path):
    def draw(text, weights=None, opset=17, **options):
        """The first inputs, and the first output for them. A weight that is a tuple is ones of that shape."""
        arrays = {k: np.ones(v, np.float32) if isinstance(v, tuple) else v for k, v in (weights or {}).items()}
        model = models.save(tmp_path / "m.onnx", text, arrays, opset)
        inputs = first_inputs(model, **options)
        output = onnxruntime.InferenceSession(model).run(None, inputs)[0]
        assert output.size
        assert np.isfinite(output).all()
        return inputs, output

    return draw


def test_audio_outlasts_a_stack_of_strides(drawn):
    text = """(float[batch,1,samples] x) => (y) {
        a = Conv<strides=[160]>(x, first) \n b = Conv<strides=[4]>(a, next) \n y = MaxPool<kernel_shape=[9]>(b) }"""
    assert drawn(text, {"first": (1, 1, 400), "next": (1, 1, 8)})[1].shape[-1] > 1


def test_a_later_constant_fixes_a_length_and_the_weights_the_channels(drawn):
    text = """(float[batch,mels,frames] x) => (y) {
        a = Conv<strides=[2], pads=[1,1]>(x, w) \n b = Transpose<perm=[0,2,1]>(a) \n y = Add(b, positions) }"""
    assert drawn(text, {"w": (4, 80, 3), "positions": (1500, 4)})[0]["x"].shape == (2, 80, 3000)


def test_positions_fix_both_sides_of_a_picture(drawn):
    text = """(float[n,3,h,w] x) => (y) {
        a = Conv<strides=[16,16]>(x, patch) \n b = Reshape(a, flat) \n c = Pad(b, token) \n y = Add(c, positions) }"""
    weights = {"patch": (2, 3, 16, 16), "flat": [0, 2, -1], "token": [0, 0, 1, 0, 0, 0], "positions": (197,)}
    assert drawn(text, weights)[0]["x"].shape == (2, 3, 224, 224)


def test_a_picture_survives_every_stride_and_meets_its_skip_connection(drawn):
    text = """(float[n,1,h,w] x) => (y) {
        a = MaxPool<kernel_shape=[100,100], strides=[100,100]>(x) \n b = Resize(a, "", up) \n y = Add(b, x) }"""
    inputs, _ = drawn(text, {"up": np.float32([1, 1, 100, 100])})
    assert inputs["x"].shape[2] % 100 == 0


@pytest.mark.parametrize("name", ["total", '"past + 1"', '"past + new"', "?", "new", "past"])
def test_a_mask_covers_the_cache_and_the_new_tokens(name, drawn):
    text = f"""(float[b,new] x, int64[b,{name}] mask, float[b,past] kv) => (y, present) {{
        present = Concat<axis=1>(kv, x) \n m = Cast<to=1>(mask) \n y = Mul(present, m) }}"""
    inputs, _ = drawn(text, shapes={"past": [5]})
    assert (inputs["x"].shape, inputs["mask"].shape) == ((2, 16), (2, 21))


def test_unnamed_axes_that_must_agree_do(drawn):
    text = "(float[?,8] x, float[2,?,8] state) => (y) { h = Gather(state, zero) \n y = Add(x, h) }"
    inputs, _ = drawn(text, {"zero": np.int64(0)})
    assert inputs["x"].shape[0] == inputs["state"].shape[1] == 2


@pytest.mark.parametrize("name", ["None", "unk", "d"])
def test_axes_that_share_only_a_placeholder_are_free_of_each_other(name, drawn):
    text = f"(float[{name},3,{name},{name}] x) => (y) {{ y = Relu(x) }}"
    assert drawn(text)[0]["x"].shape == (2, 3, 64, 64)
    assert drawn(text, shapes={"x": [1, 3, 32, 48]})[0]["x"].shape == (1, 3, 32, 48)


def test_a_name_that_stands_twice_makes_a_square_matrix(drawn):
    assert drawn("(float[n,n] a, float[n,4] x) => (y) { y = MatMul(a, x) }")[0]["a"].shape == (16, 16)


def test_indices_stay_inside_another_input(drawn):
    text = "(float[nodes,4] x, int64[edges] i) => (y) { t = Tanh(x) \n y = Gather(t, i) }"
    assert set(drawn(text, shapes={"nodes": [3], "edges": [99]})[0]["i"]) == {0, 1, 2}


def test_each_column_of_indices_has_its_own_bound_and_none_writes_twice(drawn):
    inputs, _ = drawn("(float[3,7] x, int64[20,2] i, float[20] u) => (y) { y = ScatterND(x, i, u) }")
    assert inputs["i"].max(0).tolist() == [2, 6]
    assert len(np.unique(inputs["i"], axis=0)) == 20


@pytest.mark.parametrize(
    "use",
    [
        'y = GRU<hidden_size=2>(x, w, r, "", n)',
        "s = Shape<end=1>(x) \n t = Squeeze(s) \n all = Range(zero, t, one) \n m = Cast<to=7>(n) \n"
        "column = Unsqueeze(m, last) \n inside = Less(all, column) \n y = Cast<to=1>(inside)",
    ],
)
def test_lengths_reach_the_padded_length_and_leave_some_padding(use, drawn):
    weights = {"w": (1, 6, 3), "r": (1, 6, 2), "zero": np.int64(0), "one": np.int64(1), "last": [1]}
    lengths = drawn(f"(float[5,4,3] x, int32[4] n) => (y) {{ {use} }}", weights)[0]["n"]
    assert lengths[0] == 5 > lengths[1] >= lengths[3] > 0


def test_the_lengths_of_group_query_attention_agree_with_its_cache(drawn):
    text = """(float[b,s,32] q, float[b,s,16] k, float[b,s,16] v, float[b,1,p,16] pk, float[b,1,p,16] pv,
               int32[b] last, int32 total) => (float[b,s,32] y) {
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, v, pk, pv, last, total) }"""
    inputs, _ = drawn(text)
    assert inputs["total"] == inputs["last"][0] + 1 == inputs["q"].shape[1] + inputs["pk"].shape[2]


@pytest.mark.parametrize(
    ("parameters", "node", "output", "shape"),
    [
        ("float[4] p", 'Resize(x, "", p)', "y", (1, 3, 8, 12)),
        ("int64[4] p", 'Resize(x, "", "", p)', "float[1,3,5,?] y", (1, 3, 5, 12)),
        ("int64[2] p", "Reshape(x, p)", "y", (6, 12)),
        ("int64[3] p", "Reshape(x, p)", "float[?,9,4] y", (2, 9, 4)),
        ("int64[4] p", "Expand(x, p)", "y", (3, 3, 4, 6)),
        ("int64[4] p", "Tile(x, p)", "y", (2, 6, 8, 12)),
        ("int64[8] p", "Pad(x, p)", "y", (1, 5, 6, 8)),
        ("int64[1] p", "Squeeze(x, p)", "y", (3, 4, 6)),
        ("int64[1] p", "ReduceSum(x, p)", "float[1,1,4,6] y", (1, 1, 4, 6)),
        ("int64[1] a, int64[1] b, int64[1] c", "Slice(x, a, b, c)", "y", (1, 3, 4, 4)),
        ("int64[1] a, int64[1] b, int64[1] c", "Slice(x, a, b, c)", "float[1,2,4,6] y", (1, 2, 4, 6)),
        ("int64[1] p", "TopK<axis=1>(x, p)", "y", (1, 2, 4, 6)),
    ],
)
def test_an_operators_parameters_suit_it(parameters, node, output, shape, drawn):
    made = "y, i" if "TopK" in node else "y"
    assert drawn(f"(float[1,3,4,6] x, {parameters}) => ({output}) {{ {made} = {node} }}")[1].shape == shape


def test_thresholds_let_some_boxes_through(drawn):
    text = """(float[1,20,4] b, float[1,1,20] s, int64[1] most, float[1] iou, float[1] least) => (y) {
        y = NonMaxSuppression(b, s, most, iou, least) }"""
    assert 0 < drawn(text)[0]["iou"] < 1


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Sqrt(x)",
        "y = Pow(x, half)",
        "y = Acos(x)",
        "t = Sub(x, five) \n y = Log(t)",
        "t = Sub(half, x) \n y = Log(t)",
        "a = Log(x) \n t = Sub(half, x) \n b = Log(t) \n y = Add(a, b)",
        "t = Transpose(x) \n m = ReduceMean<axes=[0]>(t) \n y = Sqrt(m)",
    ],
)
def test_values_lie_in_a_functions_domain(nodes, drawn):
    inputs, _ = drawn(f"(float[9,50] x) => (y) {{ {nodes} }}", {"half": np.float32(0.5), "five": np.float32(5)})
    assert inputs["x"].std() > 0.05


def test_a_difference_before_a_root_is_positive(drawn):
    inputs, _ = drawn("(float[9,5] a, float[9,5] b) => (y) { d = Sub(a, b) \n y = Sqrt(d) }")
    assert inputs["a"].min() > inputs["b"].max()


def test_indices_that_are_shifted_down_start_higher(drawn):
    text = "(float[5,4] x, int64[99] i) => (y) { j = Sub(i, base) \n y = Gather(x, j) }"
    assert set(drawn(text, {"base": np.int64(100)})[0]["i"]) == set(range(100, 105))


def test_values_stay_signed_before_a_norm(drawn):
    text = "(float[9,50] x) => (y) { s = Mul(x, x) \n m = ReduceMean(s) \n r = Sqrt(m) \n y = Div(x, r) }"
    assert drawn(text)[0]["x"].min() < -1


def test_each_column_of_strings_has_those_that_its_encoder_lists(tmp_path):
    nodes = []
    for column, known in enumerate([["red", "grün"], ["S", "M", "XXL"]]):
        nodes.append(helper.make_node("Constant", [], [f"at{column}"], value_int=column))
        nodes.append(helper.make_node("Gather", ["x", f"at{column}"], [f"x{column}"], axis=1))
        nodes.append(
            helper.make_node(
                "OneHotEncoder", [f"x{column}"], [f"y{column}"], "", None, "ai.onnx.ml", cats_strings=known
            )
        )
    x = helper.make_tensor_value_info("x", onnx.TensorProto.STRING, [6, 2])
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("y0", "y1")]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x], outputs)), tmp_path / "m.onnx")
    assert [set(column) for column in first_inputs(tmp_path / "m.onnx")["x"].T] == [{"red", "grün"}, {"S", "M", "XXL"}]


def test_an_openvino_ir_gets_the_inputs_of_the_model_that_it_was_made_from(tmp_path):
    import openvino

    text = """(float[n,1,t] x, int64[n] i, float[n,4] p) => (y, z) {
        a = Conv<strides=[160]>(x, w) \n y = Gather<axis=1>(a, i) \n z = Log(p) }"""
    original = models.save(tmp_path / "m.onnx", text, {"w": np.ones((3, 1, 400), np.float32)})
    openvino.save_model(openvino.Core().read_model(original), tmp_path / "m.xml")
    job = make_request(tmp_path / "m.xml", ["openvino:cpu"], Options())
    inputs = make_plan(job.spec, job.locate).first_sample().inputs
    assert inputs["x"].shape[-1] > 400
    assert all(np.array_equal(inputs[name], array) for name, array in first_inputs(original).items())


class TestSomeGiven:
    @pytest.fixture
    def given(self, tmp_path):
        text = """(float[b,new] x, int64[b,total] mask, float[b,past] kv) => (y, present) {
            present = Concat<axis=1>(kv, x) \n m = Cast<to=1>(mask) \n y = Mul(present, m) }"""
        return models.save(tmp_path / "m.onnx", text), [models.npz(tmp_path / "x.npz", x=np.ones((5, 3), np.float32))]

    def test_the_others_agree_with_them_and_follow_the_flags(self, given):
        inputs = first_inputs(*given, shapes={"past": [4]}, ranges={"kv": (7, 8)})
        assert {name: x.shape for name, x in inputs.items()} == {"x": (5, 3), "mask": (5, 7), "kv": (5, 4)}
        assert (inputs["x"] == 1).all()
        assert inputs["kv"].min() >= 7

    def test_zero_missing_gives_zeros(self, given):
        inputs = first_inputs(*given, zero_missing=True)
        assert inputs["mask"].shape == (5, 19)
        assert not inputs["kv"].any()

    @pytest.mark.parametrize("options", [{"shapes": {"b": [4]}}, {"ranges": {"x": (0, 1)}}])
    def test_no_flag_changes_a_given_input(self, options, given):
        with pytest.raises(InputError, match=r"'b'|'x'"):
            first_inputs(*given, **options)
