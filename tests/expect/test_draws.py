"""The samples that the reference chooses: redrawn ones, other sizes, an empty cache, and each side of an If."""

import numpy as np
import pytest

from normcheck import Options, verify
from normcheck.expect import oracle
from support import models
from support.running import check_named, cli, run_one

TARGET = "onnxruntime:cpu"


def shapes_by_set(run):
    return {one.label: one.shapes for one in run.input_sets}


def against(tmp_path, text, right, wrong, weights=None, **options):
    """The outcomes of a faithful and a faulty conversion, which differ in what stands for `@` in the text."""
    original = models.save(tmp_path / "original.onnx", text.replace("@", right), weights)
    runs = []
    for name, part in (("faithful", right), ("faulty", wrong)):
        model = models.save(tmp_path / f"{name}.onnx", text.replace("@", part), (weights or {}) | {"spare": 0})
        quick = Options(time=0, diagnose=False, **options)
        runs.append(verify(model, TARGET, reference_model=original, options=quick).runs[0].outcome)
    return runs


def test_inputs_that_give_nan_are_drawn_again_and_only_once(tmp_path, monkeypatch):
    text = "(float[4,8] x) => (y) { m = MatMul(x, w) \n y = Log(m) }"
    model = models.save(tmp_path / "m.onnx", text, {"w": np.linspace(0.1, 1, 64, dtype=np.float32).reshape(8, 8)})
    cold = run_one(model, TARGET)
    monkeypatch.setattr(oracle, "open_reference", None)
    warm = run_one(model, TARGET)
    assert cold.outcome == warm.outcome == "pass"
    assert cold.checks == warm.checks


def test_sizes_that_an_operator_hides_are_found_by_trying(tmp_path):
    text = "(float[n,?] x) => (float[n,3] y) { y = com.microsoft.FusedMatMul(x, w) }"
    run = run_one(models.save(tmp_path / "m.onnx", text, {"w": np.ones((512, 3), np.float32)}), TARGET)
    assert run.outcome == "pass"
    assert shapes_by_set(run)["generated"]["x"][1] == 512


@pytest.mark.parametrize(
    "nodes", ["a = Abs(x) \n n = Neg(a) \n y = Sqrt(n)", "e = Exp(x) \n b = Less(e, zero) \n y = NonZero(b)"]
)
def test_with_no_real_answer_there_is_no_verdict_and_the_input_is_named(nodes, tmp_path):
    model = models.save(tmp_path / "m.onnx", f"(float[4,8] x) => (y) {{ {nodes} }}", {"zero": np.float32(0)})
    run = run_one(model, "openvino:cpu")
    assert run.outcome == "inconclusive"
    assert "'x'" in run.message


def test_the_users_inputs_are_not_redrawn(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x, float[2,4] k) => (y) { s = Sqrt(x) \n y = Add(s, k) }")
    run = run_one(model, TARGET, [models.npz(tmp_path / "x.npz", x=models.X)])
    assert run.outcome == "inconclusive"
    run = run_one(model, TARGET, [models.npz(tmp_path / "x.npz", x=np.abs(models.X))])
    assert (run.outcome, run.input_sets[0].generated) == ("pass", ["k"])


@pytest.mark.parametrize(("axis", "size"), [(0, 2), (1, 16)])
def test_a_size_frozen_by_tracing_shows_unless_the_user_pins_it(axis, size, tmp_path):
    text = "(float[batch,seq] x) => (y) { n = @ \n f = Cast<to=1>(n) \n y = Div(x, f) }"
    parts = f"Shape<start={axis}, end={axis + 1}>(x)", f"Constant<value=int64[1]{{{size}}}>()"
    assert against(tmp_path, text, *parts) == ["pass", "mismatch"]
    assert against(tmp_path, text, *parts, shapes={"x": [2, 16]}) == ["pass", "pass"]


def test_a_frozen_reshape_is_not_fitted_to(tmp_path):
    text = "(float[batch,seq] x) => (y) { r = Reshape(x, @) \n y = Tanh(r) }"
    faithful, faulty = against(tmp_path, text, "free", "frozen", {"free": [-1], "frozen": [7]})
    assert (faithful, faulty) == ("pass", "unsupported")


@pytest.mark.parametrize(("ours", "theirs"), [("1,8", "batch,seq"), ("batch,seq", "1,8")])
def test_a_size_that_either_model_fixes_stays(ours, theirs, tmp_path):
    model = models.save(tmp_path / "m.onnx", f"(float[{ours}] x) => (y) {{ y = Tanh(x) }}")
    original = models.save(tmp_path / "o.onnx", f"(float[{theirs}] x) => (y) {{ y = Tanh(x) }}")
    run = verify(model, TARGET, reference_model=original, options=Options(time=0)).runs[0]
    assert run.outcome == "pass"
    assert {tuple(shapes["x"]) for shapes in shapes_by_set(run).values()} == {(1, 8)}


@pytest.mark.parametrize("sets", [1, 2])
def test_given_inputs_are_tried_at_another_size_too(sets, tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[n,4] x) => (y) { y = Tanh(x) }")
    run = run_one(model, TARGET, [models.npz(tmp_path / f"{n}.npz", x=models.X + n) for n in range(sets)])
    assert run.outcome == "pass"
    assert shapes_by_set(run)["resized"]["x"][0] != 2


DECODER = """(float[b,new] x, float[b,past] kv) => (y, present) {
    present = Concat<axis=1>(kv, x) \n n = Shape<start=1>(kv) \n m = @ \n f = Cast<to=1>(m) \n y = Add(present, f) }"""


def test_a_decoder_is_tried_with_an_empty_cache(tmp_path):
    assert against(tmp_path, DECODER, "Identity(n)", "Max(n, one)", {"one": [1]}) == ["pass", "mismatch"]


def test_the_chosen_shapes_are_printed_and_a_size_may_be_0(tmp_path):
    model = models.save(tmp_path / "m.onnx", DECODER.replace("@", "Identity(n)"))
    done = cli("run", model, "--target", TARGET, "--time", 0, "--shape", "past=0")
    assert done.returncode == 0
    assert "x=2x16, kv=2x0" in done.stdout


def branching(condition, then="Tanh", otherwise="Sin"):
    return f"""{condition}
        y = If<then_branch = a () => (t) {{ t = {then}(x) }}, else_branch = b () => (e) {{ e = {otherwise}(x) }}>(c)"""


@pytest.mark.parametrize("side", ["then", "otherwise"])
@pytest.mark.parametrize(
    ("switch", "condition"),
    [
        ("int64", "c = Equal(s, rate)"),
        ("int64", "k = Div(s, ten) \n c = Equal(k, rate)"),
        ("float", "c = Greater(s, level)"),
        ("bool[1]", "c = Identity(s)"),
        ("float[3,4]", "m = ReduceMean<keepdims=0>(s) \n c = Less(m, level)"),
        ("float[1,1,9]", "v = Conv(s, taps) \n m = ReduceMin<keepdims=0>(v) \n c = Greater(m, level)"),
        ("float[n]", "k = Size(s) \n c = Greater(k, ten)"),
    ],
)
def test_a_fault_on_either_side_of_an_if_shows(switch, condition, side, tmp_path):
    weights = {"rate": np.int64(16000), "ten": np.int64(100), "level": np.float32(30), "taps": np.ones((1, 1, 3), "f4")}
    text = f"(float[2,8] x, {switch} s) => (float[2,8] y) {{ {branching(condition, **{side: '@'})} }}"
    assert against(tmp_path, text, "Atan", "Cos", weights) == ["pass", "mismatch"]


def test_an_if_inside_another_is_reached(tmp_path):
    text = f"""(float[2,8] x, int64 mode, int64 s) => (float[2,8] z) {{
        outer = Greater(mode, many)
        z = If<then_branch = p () => (y) {{ {branching("c = Equal(s, many)", otherwise="@")} }},
               else_branch = q () => (n) {{ n = Neg(x) }}>(outer) }}"""
    assert against(tmp_path, text, "Atan", "Cos", {"many": np.int64(50)}) == ["pass", "mismatch"]


def test_a_branch_that_no_input_reaches_withholds_the_pass_unless_the_user_chose(tmp_path):
    condition = "m = Mul(s, s) \n c = Equal(m, square)"
    text = f"(float[2,4] x, int64 s) => (float[2,4] y) {{ {branching(condition)} }}"
    model = models.save(tmp_path / "m.onnx", text, {"square": np.int64(12345**2)})
    run = run_one(model, TARGET)
    assert run.outcome == "inconclusive"
    assert "'s'" in run.message
    assert run_one(model, TARGET, [models.npz(tmp_path / "s.npz", s=np.int64(12345))]).outcome == "pass"


@pytest.mark.parametrize(
    "noise",
    [
        "n = RandomNormalLike(x)",
        "n = RandomUniform<shape=[3,200], low=-2.0>()",
        "p = Sigmoid(x) \n n = Bernoulli(p)",
        "d = Multinomial<sample_size=200>(x) \n n = Cast<to=1>(d)",
        "n = Dropout(x, ratio, training)",
    ],
)
def test_random_operators_are_named_and_get_the_same_noise_on_both_sides(noise, tmp_path):
    text = f"(float[3,200] x) => (y) {{ {noise} \n y = @(x, n) }}"
    weights = {"ratio": np.float32(0.5), "training": np.array(True)}
    assert against(tmp_path, text, "Add", "Sub", weights) == ["pass", "mismatch"]
    run = run_one(tmp_path / "original.onnx", TARGET)
    assert run.outcome == "pass"
    assert run.random_operators[0].split()[0] in noise


def test_noise_may_have_a_shape_that_depends_on_data(tmp_path):
    text = """(float[300] x) => (y) {
        b = Greater(x, zero) \n i = NonZero(b) \n kept = Gather(x, i)
        n = RandomNormalLike(kept) \n y = Add(kept, n) }"""
    assert run_one(models.save(tmp_path / "m.onnx", text, {"zero": np.float32(0)}), "openvino:cpu").outcome == "pass"


def test_noise_stays_random_against_stored_outputs(tmp_path):
    model = models.save(tmp_path / "m.onnx", "(float[2,4] x) => (y) { n = RandomNormalLike(x) \n y = Add(x, n) }")
    run = run_one(model, TARGET, {"x": models.X}, {"y": models.X})
    assert (run.outcome, run.fixed_noise) == ("inconclusive", False)


def test_a_mask_follows_the_sizes_of_a_sweep(tmp_path):
    text = """(float[b,new] x, int64[b,total] mask, float[b,past] kv) => (y, present) {
        present = Concat<axis=1>(kv, x) \n m = Cast<to=1>(mask) \n y = Mul(present, m) }"""
    run = run_one(models.save(tmp_path / "m.onnx", text), TARGET, sweep=[{"past": [0]}, {"new": [1]}])
    assert [(point.outcome, point.shapes["mask"]) for point in run.sweep] == [("pass", [2, 16]), ("pass", [2, 17])]


def test_inputs_get_louder_until_the_model_responds(tmp_path):
    text = "(float[4,50] x) => (y) { s = Sub(x, level) \n r = Relu(s) \n y = @(r) }"
    assert against(tmp_path, text, "Identity", "Neg", {"level": np.float32(6)}) == ["pass", "mismatch"]


def test_inputs_get_quieter_where_the_answer_blows_up(tmp_path):
    text = "(float[4,50] x) => (y) { s = Mul(x, gain) \n y = Exp(s) }"
    run = run_one(models.save(tmp_path / "m.onnx", text, {"gain": np.float32(15)}), TARGET)
    assert run.outcome == "pass"
    assert max(output.max_expected for check in run.checks for output in check.outputs) < 10


def test_a_decoder_with_both_paths_in_one_graph_gets_a_mask_that_suits_each(tmp_path):
    text = """(float[b,new] x, int64[b,total] mask, float[b,past] past_kv, bool[1] use_cache) => (y) {
        m = Cast<to=1>(mask)
        y = If<then_branch = a () => (t) { all = Concat<axis=1>(past_kv, x) \n t = Mul(all, m) },
               else_branch = b () => (e) { e = @(x, m) }>(use_cache) }"""
    assert against(tmp_path, text, "Mul", "Add") == ["pass", "mismatch"]


def test_noise_that_a_conversion_cannot_share_is_turned_off(tmp_path):
    import openvino

    text = "(float[3,9] x, float[1] level) => (y) { n = RandomNormalLike(x) \n m = Mul(n, level) \n y = Add(x, m) }"
    original = models.save(tmp_path / "m.onnx", text)
    openvino.save_model(openvino.Core().read_model(original), tmp_path / "m.xml")
    for ranges, outcome in (({}, "pass"), ({"level": (1, 2)}, "inconclusive")):
        options = Options(time=0, ranges=ranges)
        run = verify(tmp_path / "m.xml", "openvino:cpu", reference_model=original, options=options).runs[0]
        assert (run.outcome, run.fixed_noise) == (outcome, False)


def test_a_classifier_that_is_certain_gets_other_inputs(tmp_path):
    text = "(float[1,3] x) => (y) { s = Mul(x, gain) \n y = Softmax(s) }"
    run = run_one(models.save(tmp_path / "m.onnx", text, {"gain": np.float32(20)}), TARGET)
    assert (run.outcome, check_named(run, "first_run").outputs[0].max_expected < 0.99) == ("pass", True)


def test_a_redrawn_sample_that_blows_up_is_left_out(tmp_path):
    text = "(float[1] x) => (y) { s = Mul(x, gain) \n y = Exp(s) }"
    model = models.save(tmp_path / "m.onnx", text, {"gain": np.float32(-9)})
    for seed in range(6):
        run = run_one(model, TARGET, seed=seed)
        first = check_named(run, "first_run").outputs[0].max_expected
        assert all(one.max_expected <= 100 * max(first, 1) for one in check_named(run, "changed_input").outputs)
