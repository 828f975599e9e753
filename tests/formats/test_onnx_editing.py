"""Models that onnx-ir would drop a part of, rename or refuse are still rounded and cut, and keep their meaning."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from normcheck.formats.onnx.cuts import Graph, passing_through
from normcheck.formats.onnx.editing import to_ir, unpacked
from normcheck.formats.onnx.proto import load, outline
from normcheck.formats.onnx.rounding import write_rounded
from normcheck.formats.onnx.simulation import Simulation, Trial

onnxruntime = pytest.importorskip("onnxruntime")

X = {"x": np.array([[0.3, -1.7, 2.9, 0.11]], np.float32)}
W = np.array([0, 1.3, 0, -0.7], np.float32)
SPARSE = helper.make_sparse_tensor(
    numpy_helper.from_array(W[1::2], "w"), numpy_helper.from_array(np.array([1, 3], np.int64)), [4]
)


def parsed(body, outputs="float[1,4] y", inputs="float[1,4] x", opset=17, version=10):
    opsets = f'["" : {opset}, "ai.onnx.ml" : 1, "com.microsoft" : 1, "local" : 1]'
    return parser.parse_model(f"<ir_version: {version}, opset_import: {opsets}> g ({inputs}) => ({outputs}) {body}")


def weighted(model):
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


def with_sparse_weight():
    model = parsed("{ a = Mul(x, w) y = Tanh(a) }")
    model.graph.sparse_initializer.append(SPARSE)
    return model


def with_sparse_constant():
    model = parsed("{ a = Mul(x, w) y = Tanh(a) }")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=SPARSE))
    return model


def with_map_output():
    model = parsed("{ y = Tanh(x) z = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2, 3]>(y) }")
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.output.add(name="z", type=helper.make_sequence_type_proto(scores))
    return model


def with_strings_that_are_not_utf8():
    model = parsed("{ y = Tanh(x) }")
    labels = helper.make_node("Constant", [], ["labels"], value_strings=[b"caf\xe9"])
    model.graph.node.extend([labels, helper.make_node("Constant", [], ["label"], value_string=b"\xff")])
    return model


def with_one_name_for_all_nodes():
    model = parsed("{ a = Tanh(x) y = Mul(a, x) }")
    for node in model.graph.node:
        node.name = "same"
    return model


BRANCHES = "then_branch = t () => (float[1,4] b) { b = Mul(a, x) }, else_branch = e () => (float[1,4] b) { b = Neg(a) }"
FUNCTION = '<domain: "local", opset_import: ["" : 17]> f (p) => (q) { t = Tanh(p) q = Mul(t, p) }'
MODELS = {
    "subgraphs": parsed(f"{{ a = Tanh(x) c = Constant<value = bool {{1}}>() y = If<{BRANCHES}>(c) }}"),
    "function": parsed(f"{{ a = local.f(x) y = local.f(a) }} {FUNCTION}"),
    "sparse weight": with_sparse_weight(),
    "sparse constant": with_sparse_constant(),
    "map": with_map_output(),
    "bytes": with_strings_that_are_not_utf8(),
    "sequence": parsed("{ a = Tanh(x) s = SequenceConstruct(a) y = ConcatFromSequence<axis = 0>(s) }"),
    "optional ends": weighted(
        parsed('{ h = Constant<value = float {2}>() a = Clip(x, "", h) y, "", d = LayerNormalization(a, w) }')
    ),
    "unsorted": parsed("{ y = Mul(a, x) a = Tanh(x) }"),
    "input as output": parsed("{ y = Tanh(x) }", outputs="float[1,4] y, x"),
    "unknown operator": parsed("{ a = com.microsoft.Gelu(x) y = Tanh(a) }"),
    "weight as input": weighted(parsed("{ y = Mul(x, w) }", inputs="float[1,4] x, float[4] w", opset=8, version=3)),
}


def session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def answer(model, inputs):
    return session(model).run(["y"], inputs)[0]


def saved(model, folder, **options):
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx"


def rounded(source, precision="f16"):
    def ask_types(names):
        found = {output.name: output.type for output in session(destination).get_outputs()}
        return {name: "float32" for name in names if found[name] == "tensor(float)"}

    write_rounded(load(source), Simulation(precision), destination := source.with_name("rounded.onnx"), ask_types)
    return destination


def whole(source):
    graph = Graph(source, [])
    return graph.cut(range(len(graph)), ["y"], X)


@pytest.mark.parametrize("name", MODELS)
def test_a_rounded_model_rounds_only_when_asked(name, tmp_path):
    source = saved(MODELS[name], tmp_path)
    model, exact = rounded(source), answer(source, X)
    np.testing.assert_array_equal(answer(model, X | Trial(size=0).feed()), exact)
    assert 0 < np.abs(answer(model, X | Trial().feed()) - exact).max() < 0.01
    assert [output.name for output in onnx.load(model).graph.output] == [o.name for o in MODELS[name].graph.output]


@pytest.mark.parametrize("name", MODELS)
def test_a_cut_of_all_nodes_gives_the_models_answer(name, tmp_path):
    cut = whole(source := saved(MODELS[name], tmp_path))
    cut.save(tmp_path / "cut.onnx")
    assert list(cut.model.graph.input) == [MODELS[name].graph.input[0]]
    np.testing.assert_array_equal(answer(tmp_path / "cut.onnx", cut.inputs), answer(source, X))


@pytest.mark.parametrize("name", ["sparse constant", "map", "bytes"])
def test_what_onnx_ir_cannot_hold_comes_back_unchanged(name):
    graph = unpacked(ir.to_proto(to_ir(onnx.ModelProto.FromString(MODELS[name].SerializeToString())))).graph
    assert graph.output == MODELS[name].graph.output
    assert [list(node.attribute) for node in graph.node] == [list(node.attribute) for node in MODELS[name].graph.node]


def test_external_weights_stay_outside_until_a_reproducer_takes_them_in(tmp_path):
    model = weighted(parsed("{ y = Mul(x, w) }"))
    source = saved(model, tmp_path, save_as_external_data=True, location="w.bin", size_threshold=0)
    (tmp_path / "w.bin").rename(tmp_path / "away")
    model, cut = rounded(source), whole(source)
    (tmp_path / "away").rename(tmp_path / "w.bin")
    np.testing.assert_array_equal(answer(model, X | Trial(size=0).feed()), X["x"] * W)
    cut.save_as_test(tmp_path / "test", X | {"y": X["x"] * W}, tmp_path)
    np.testing.assert_array_equal(answer(tmp_path / "test/model.onnx", X), X["x"] * W)


def test_nodes_keep_the_names_that_the_file_gives_them(tmp_path):
    for model, names in ((MODELS["unsorted"], ["a", "y"]), (with_one_name_for_all_nodes(), ["same", "same"])):
        graph = Graph(saved(model, tmp_path), [])
        assert [graph.describe(place).name for place in range(len(graph))] == names


def test_no_cut_begins_at_a_sequence(tmp_path):
    cut = Graph(saved(MODELS["sequence"], tmp_path), []).cut([2], ["y"], {"a": X["x"]})
    assert [node.op_type for node in cut.model.graph.node] == ["SequenceConstruct", "ConcatFromSequence"]
    assert list(cut.inputs) == ["a"]


@pytest.mark.parametrize("value", [X["x"], np.array(True), np.array(["a", "bc"])])
def test_a_value_passes_through(value):
    cut = passing_through(value)
    np.testing.assert_array_equal(answer(cut.model.SerializeToString(), cut.inputs), value)


def test_a_rounding_drops_bits_and_spares_small_integers_infinities_and_masks(tmp_path):
    lowest = np.finfo(np.float32).min
    x = np.float32([1 + 2**-9, 1 + 3 * 2**-9, 7, 0, np.inf, np.nan, lowest])
    model = rounded(saved(parsed("{ y = Identity(x) }", "y", "float[7] x"), tmp_path), "bf16")
    np.testing.assert_array_equal(
        answer(model, {"x": x} | Trial().feed()), [1, 1 + 2**-7, 7, 0, np.inf, np.nan, lowest]
    )


def test_an_outline_finds_its_large_weights_in_the_original_file(tmp_path):
    model, large = parsed("{ y = Mul(x, large) }", "y", "float[1] x"), np.arange(2**16, dtype=np.float32)
    model.graph.initializer.append(numpy_helper.from_array(large, "large"))
    small = outline(saved(model, tmp_path), "m.onnx").SerializeToString()
    (tmp_path / "outline.onnx").write_bytes(small)
    assert len(small) < 1000
    np.testing.assert_array_equal(answer(tmp_path / "outline.onnx", {"x": np.float32([2])}), 2 * large)


def test_onnx_ir_prints_no_warning(tmp_path):
    saved(parsed("{ y = Tanh(x) }", outputs="y, absent"), tmp_path)
    script = "from pathlib import Path; from normcheck.formats.onnx.cuts import Graph; Graph(Path('m.onnx'), [])"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert done.stderr == b""
