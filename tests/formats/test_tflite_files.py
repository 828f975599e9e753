"""What is read from TFLite and Circle files and from nnpackages, with no runtime."""

import numpy as np
import pytest

from normcheck.errors import InputError
from normcheck.formats import read_model, tflite
from normcheck.formats.folders import model_in_package

models = pytest.importorskip("support.tflite_models")
Operator, Tensor = models.Operator, models.Tensor


def read(path):
    return read_model(path.name, path)[1]


def described(infos):
    return {info.name: str(info) for info in infos}


@pytest.mark.parametrize("name", ["tflite", "circle"])
def test_is_known_by_its_content_and_keeps_its_quantised_types(name, tmp_path):
    path = models.quantised_sum(tmp_path / f"m.{name}", "int8").rename(tmp_path / "download")
    found, model = read_model(path.name, path)
    assert found.name == name
    assert described(model.signature.inputs) == {"a": "int8[2,4]", "b": "int8[2,4]"}


def test_a_circle_file_under_a_tflite_name_is_refused(tmp_path):
    with pytest.raises(InputError, match="TFL3"):
        read(models.two_outputs(tmp_path / "m.circle").rename(tmp_path / "m.tflite"))


def test_a_truncated_file_is_refused(tmp_path):
    path = models.convolution(tmp_path / "m.tflite")
    whole = path.read_bytes()
    for size in range(1, len(whole) - 3, 5):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match="truncated"):
            read(path)


def test_weights_behind_the_flatbuffer_must_be_there(tmp_path):
    def move_out(model):
        model.buffers[2] = models.schema.BufferT(offset=2**31, size=540)

    with pytest.raises(InputError, match="its weights"):
        read(models.edit(models.convolution(tmp_path / "m.tflite"), move_out))


def test_a_scalar_is_not_a_tensor_of_unknown_rank(tmp_path):
    tensors = {"scalar": Tensor(()), "any": Tensor(None), "idle": Tensor((None, 2)), "y": Tensor(None)}
    path = models.save(tmp_path / "m.tflite", tensors, [models.add("scalar", "any", "y")], list(tensors)[:3], ["y"])
    model = read(path)
    assert [info.shape for info in model.signature.inputs] == [(), None, (None, 2)]
    assert model.unused_inputs == {"idle"}


def test_an_old_file_has_one_byte_codes_and_no_rank_flags(tmp_path):
    def age(model):
        model.operatorCodes[0].builtinCode = 0
        for tensor in model.subgraphs[0].tensors:
            tensor.hasRank = False

    tensors = {"table": models.constant(np.ones((7, 3), np.float32)), "id": Tensor((), "int32"), "y": Tensor(None)}
    path = models.save(tmp_path / "m.tflite", tensors, [Operator("GATHER", ["table", "id"], ["y"])], ["id"], ["y"])
    model = read(models.edit(path, age))
    assert described([*model.signature.inputs, *model.signature.outputs]) == {"id": "int32[]", "y": "float32[...]"}
    assert model.roles["id"].table_size == 7


@pytest.mark.parametrize(
    ("operator", "size"),
    [
        (Operator("GATHER", ["table", "ids"], ["y"], "GatherOptions", {"axis": -1}), 3),
        (Operator("EMBEDDING_LOOKUP", ["ids", "table"], ["y"]), 7),
    ],
)
def test_ids_are_bound_by_the_axis_that_they_index(operator, size, tmp_path):
    tensors = {"table": models.constant(np.ones((7, 3), np.float32)), "ids": Tensor((5,), "int32"), "y": Tensor(None)}
    assert read(models.save(tmp_path / "m.tflite", tensors, [operator], ["ids"], ["y"])).roles["ids"].table_size == size


def test_layout_is_given_only_where_the_operators_show_it(tmp_path):
    tensors = dict.fromkeys(["pixels", "planes", "a", "b", "sum", "kernel", "features", "y"], Tensor((1, 4, 4, 4)))
    tensors |= {"bias": Tensor((4,)), "order": models.constant(np.int32([0, 2, 3, 1]))}
    operators = [
        Operator("DEQUANTIZE", ["pixels"], ["a"]),
        Operator("TRANSPOSE", ["planes", "order"], ["b"]),
        models.add("a", "b", "sum"),
        models.convolve("sum", "features"),
        Operator("RELU", ["features"], ["y"]),
    ]
    seen = read(models.save(tmp_path / "m.tflite", tensors, operators, ["pixels", "planes"], ["y"])).signature
    assert [info.layout for info in (*seen.inputs, *seen.outputs)] == ["NHWC", None, "NHWC"]


def test_operator_numbers_are_the_schemas():
    names = {number: name for name, number in vars(models.schema.BuiltinOperator).items() if name.isupper()}
    assert {names[number] for number in tflite._PICTURE_INPUT} == {
        "AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "DEPTH_TO_SPACE", "L2_POOL_2D", "MAX_POOL_2D",
        "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPACE_TO_DEPTH", "TRANSPOSE_CONV",
    }  # fmt: skip
    assert {names[number] for number in tflite._KEEP_AXES} == {
        "ADD", "CAST", "CONCATENATION", "DEQUANTIZE", "DIV", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "MAXIMUM",
        "MINIMUM", "MIRROR_PAD", "MUL", "PAD", "PADV2", "PRELU", "QUANTIZE", "RELU", "RELU6", "RELU_N1_TO_1",
        "SOFTMAX", "SUB", "TANH",
    }  # fmt: skip


def test_a_manifest_may_be_saved_on_windows(tmp_path):
    model = models.two_outputs(tmp_path / "m.tflite")
    manifest = models.package(model) / "metadata/MANIFEST"
    manifest.write_text(f"\n{manifest.read_text()}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert model_in_package(tmp_path) == model


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "JSON"),
        ('["m.tflite"]', "'models'"),
        ('{"models": "m.tflite"}', "'models'"),
        ('{"models": []}', "'models'"),
        ('{"models": ["m.tflite", "n.tflite"]}', "2 models"),
        ('{"models": ["../m.tflite"]}', "outside"),
        ('{"models": ["n.tflite"]}', "'n.tflite'"),
    ],
)
def test_a_bad_manifest_is_refused_with_the_cause(text, cause, tmp_path):
    folder = models.package(models.two_outputs(tmp_path / "m.tflite"))
    (folder / "metadata/MANIFEST").write_text(text)
    with pytest.raises(InputError, match=cause):
        model_in_package(folder)
