"""Caffe, Darknet and Torch7 files on OpenCV, whose names for their layers the readers must arrive at."""

import cv2
import numpy as np
import pytest

from normcheck import InputError
from normcheck.formats import read_model
from support import classic_models as classic
from support.classic_models import Module, field, pointwise, values
from support.running import run_one

X, W, B = values(1, 4, 6, 6), values(4, 4, seed=1), values(4, seed=2)
PROTOTXT = """# { is no field here
input: "data"  input_dim: 10  input_dim: 4  input_dim: 8  input_dim: 8
layer { name: "mix" type: "Convolution" bottom: "data" top: "c" convolution_param { num_output: 4 kernel_size: 1 } }
layer { name: "rectify" type: "ReLU" bottom: "c" top: "c" }
layer { name: "halve" type: 'Slice' bottom: "c" top: ["low", "high"] slice_param: < axis: 1, slice_point: 1 > }
"""
CFG = "[net]\nwidth=6\nheight=6\nchannels=4\n\n# one layer\n[convolutional]\nfilters = 4\nsize=1\nactivation=leaky\n"


def written(path, text):
    path.write_bytes(text.encode())
    return path


def as_windows_saves(text):
    return "\ufeff" + text.replace("\n", "\r\n\r\n")


def names_of(path, config=None):
    info = read_model(path.name, path, config)[1]
    return list(info.inner), [output.name for output in info.signature.outputs]


def opencvs_names(net):
    return list(net.getLayerNames()), list(net.getUnconnectedOutLayersNames())


@pytest.fixture
def caffemodel(tmp_path):
    classic.write_caffemodel(tmp_path / "weights.caffemodel", [("mix", [W.reshape(4, 4, 1, 1), B])])
    return tmp_path / "weights.caffemodel"


def test_caffe_outputs_are_blobs_or_layers(caffemodel, tmp_path):
    prototxt, mixed = written(tmp_path / "net.prototxt", PROTOTXT), pointwise(X, W, B)
    rectified = np.maximum(mixed, 0)
    answer = {"mix": mixed, "c": rectified, "rectify": rectified, "high": rectified[:, 1:]}
    run = run_one(caffemodel, "opencv:cpu", {"data": X}, answer, prototxt, outputs=list(answer))
    assert run.outcome == "pass", run.message


def test_a_prototxt_as_windows_saves_it_may_be_the_model(caffemodel, tmp_path):
    prototxt, rectified = (
        written(tmp_path / "net.prototxt", as_windows_saves(PROTOTXT)),
        np.maximum(pointwise(X, W, B), 0),
    )
    run = run_one(prototxt, "opencv:cpu", {"data": X}, {"low": rectified[:, :1], "high": rectified[:, 1:]}, caffemodel)
    assert run.outcome == "pass", run.message


def test_caffes_old_form_of_a_layer_is_read(tmp_path):
    text = """input: "data" input_dim: 1 input_dim: 4 input_dim: 6 input_dim: 6
    layers { name: "mix" type: CONVOLUTION bottom: "data" top: "c"
             convolution_param { num_output: 4 kernel_size: 1 } }"""
    blobs = (field(7, field(1, bytes(a.shape))) + field(5, a.tobytes()) for a in (W.reshape(4, 4, 1, 1), B))
    (tmp_path / "net.caffemodel").write_bytes(field(2, field(4, b"mix") + b"".join(field(6, blob) for blob in blobs)))
    run = run_one(written(tmp_path / "net.prototxt", text), "opencv:cpu", {"data": X}, {"c": pointwise(X, W, B)})
    assert run.outcome == "pass", run.message


def test_a_darknet_net_runs(tmp_path):
    written(tmp_path / "net.cfg", as_windows_saves(CFG))
    weights, mixed = classic.darknet_weights(tmp_path / "net.weights", B, W), pointwise(X, W, B)
    run = run_one(weights, "opencv:cpu", {"data": X}, {"leaky_1": np.maximum(mixed, mixed / 10)})
    assert run.outcome == "pass", run.message


def test_darknet_layers_have_opencvs_names(tmp_path):
    yolo = "[yolo] mask=0 anchors=1,1 classes=1 num=1"
    text = f"""[net] width=8 height=8 channels=3  [crop] crop_width=8 crop_height=8
        [convolutional] filters=4 size=3 pad=1 batch_normalize=1 activation=mish  [maxpool] size=2 stride=2
        [route] layers=-1 groups=2 group_id=1  [route] layers=-1,-2  [dropout]  [shortcut] from=-2 activation=leaky
        [sam] from=-2  {yolo}  [route] layers=-2  [upsample] stride=2  [reorg] stride=2
        [convolutional] filters=6 size=1  [region] anchors=1,1 classes=1 num=1
        [route] layers=2  [avgpool]  [connected] output=5 batch_normalize=1 activation=relu  [softmax]"""
    cfg = written(tmp_path / "net.cfg", "\n".join(text.split()))
    floats = 4 * (27 + 4) + 6 * (24 + 1) + 5 * (4 + 4)
    weights = classic.darknet_weights(tmp_path / "net.weights", np.ones(floats))
    assert names_of(cfg, weights) == opencvs_names(cv2.dnn.readNetFromDarknet(str(cfg), str(weights)))
    with pytest.raises(InputError, match="truncated"):
        names_of(cfg, classic.darknet_weights(weights, np.ones(floats - 1)))


def torch_convolution(kind="SpatialConvolution", **more):
    sizes = {"kW": 1, "kH": 1, "dW": 1, "dH": 1, "padW": 0, "padH": 0, "nOutputPlane": 4}
    return Module(kind, weight=W.reshape(4, 4, 1, 1).copy(), bias=B.copy(), **sizes, **more)


def test_a_torch7_net_runs_and_gives_a_named_layer(tmp_path):
    model = classic.torch7(tmp_path / "m.net", Module("Sequential", torch_convolution(), Module("Tanh")))
    answer = {"l1_Convolution": pointwise(X, W, B), "l2_TanH": np.tanh(pointwise(X, W, B))}
    run = run_one(model, "opencv:cpu", {"input": X}, answer, outputs=list(answer))
    assert run.outcome == "pass", run.message
    with pytest.raises(InputError, match="--shape input="):
        run_one(model, "opencv:cpu")


def test_torch7_layers_have_opencvs_names(tmp_path):
    """The containers and modules of ENet, and a few more."""
    indices = values(1)
    pool = Module("SpatialMaxPooling", kW=2, kH=2, dW=2, dH=2, ceil_mode=False, indices=indices)
    norm = Module("SpatialBatchNormalization", eps=1e-3, running_mean=B.copy(), running_var=B**2)
    side = Module("Sequential", torch_convolution(), norm, Module("SpatialDropout", p=0.1))
    net = Module(
        "Sequential",
        Module("ConcatTable", torch_convolution(), pool),
        Module("JoinTable", dimension=2),
        Module("PReLU", weight=B.copy(), nOutputPlane=4),
        Module("ConcatTable", side, Module("Sequential", Module("Identity"), Module("Padding", dim=1, pad=1))),
        Module("CAddTable"),
        Module("Concat", Module("ReLU"), Module("Dropout", p=0.5, v2=True), dimension=2),
        Module("DepthConcat", Module("Sigmoid"), Module("Square"), dimension=2),
        Module("Parallel", Module("ReLU"), Module("Tanh"), inputDimension=2, outputDimension=2),
        Module("SpatialMaxUnpooling", pooling=pool, indices=indices),
        torch_convolution("SpatialDilatedConvolution", dilationW=2, dilationH=2),
        torch_convolution("SpatialFullConvolution", adjW=0, adjH=0),
    )
    model = classic.torch7(tmp_path / "m.t7", net)
    assert names_of(model) == opencvs_names(cv2.dnn.readNetFromTorch(str(model)))
