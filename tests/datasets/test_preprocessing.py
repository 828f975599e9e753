"""What is done to pictures."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from normcheck import InputError
from normcheck.plan import make_plan
from normcheck.plan.flags import JobFlags
from support import tflite_models
from support.feeding import fed, pattern, picture, taking

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
IMAGENET = {"image_mean": "0.485,0.456,0.406", "image_std": "0.229,0.224,0.225"}
PIXELS = pattern(50, 37)


@pytest.fixture
def one(tmp_path):
    """What a model with this input gets of one picture."""

    def one(declared, config=None, pixels=PIXELS, **flags):
        if config:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        folder = picture(tmp_path / "val/a.png", pixels).parent
        return fed(taking(tmp_path / "onnx", f"{declared} x"), folder, **flags).batches[0].inputs["x"]

    return one


def by_hand(size, box=None, resample=2, scale=1 / 255, mean=MEAN, std=STD):
    pixels = np.asarray(Image.fromarray(PIXELS).resize(size, resample).crop(box), np.float64)
    return ((pixels * scale - mean) / std).transpose(2, 0, 1)[None]


# From torchvision 0.29's Resize, CenterCrop, ToTensor and Normalize: three elements, and the mean of all.
@pytest.mark.parametrize(
    ("size", "shorter", "crop", "resample", "expected"),
    [
        ((50, 37), 32, (28, 28), "bilinear", [0.33094, -0.02241, 0.49621, 0.24146]),
        ((37, 54), 32, (29, 25), "bicubic", [0.21106, 1.37815, -0.4624, 0.23344]),
        ((41, 30), 20, (24, 23), "bilinear", [-2.1179, 0.62535, -1.80444, -0.05129]),
    ],
)
def test_flags_and_configs_give_what_torchvision_does(one, tmp_path, size, shorter, crop, resample, expected):
    declared, flags = f"float[1,3,{crop[1]},{crop[0]}]", {"image_resize": shorter, "image_filter": resample} | IMAGENET
    got = one(declared, None, pattern(*size), **flags)[0]
    assert np.allclose([got[0, 0, 0], got[1, 11, 7], got[2, -1, -1], got.mean()], expected, atol=1e-5, rtol=0)
    config = {"size": {"shortest_edge": shorter}, "crop_size": {"width": crop[0], "height": crop[1]}}
    config |= {"resample": Image.Resampling[resample.upper()], "image_mean": MEAN, "image_std": STD}
    assert np.array_equal(one("float[n,c,h,w]", config, pattern(*size))[0], got)
    for given in (flags, {"preprocessor": str(tmp_path)}):
        model, inputs = str(taking(tmp_path, f"{declared} x")), [str(tmp_path / "val/a.png")]
        job = JobFlags(model=model, target=["onnx:cpu"], inputs=inputs, **given).request()
        assert np.array_equal(make_plan(job.spec, job.locate).first_sample().inputs["x"][0], got)


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ({"size": 16, "feature_extractor_type": "ViTFeatureExtractor"}, {}, by_hand((16, 16))),
        ({"size": {"height": 10, "width": 20, "longest_edge": None}, "resample": 3}, {}, by_hand((20, 10), None, 3)),
        ({"size": 20, "crop_size": 16, "do_center_crop": True}, {}, by_hand((27, 20), (6, 2, 22, 18))),
        ({"size": 20, "crop_size": 16, "image_processor_type": "DeiT"}, {}, by_hand((20, 20), (2, 2, 18, 18))),
        ({"size": [20, 24], "crop_size": 16, "do_center_crop": False}, {}, by_hand((24, 20))),
        ({"size": 14, "crop_pct": 0.875}, {}, by_hand((21, 16), (4, 1, 18, 15))),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, {}, by_hand((384, 384))),
        ({"size": 30, "max_size": 32, "do_pad": True, "image_processor_type": "Detr"}, {}, by_hand((32, 24))),
        ({"size": 16, "do_resize": False, "do_normalize": False}, {}, by_hand((50, 37), mean=0, std=1)),
        ({"size": 16, "do_rescale": False}, {}, by_hand((16, 16), scale=1)),
        (
            {"size": 16, "rescale_factor": 0.5, "image_mean": 2, "image_std": 4},
            {},
            by_hand((16, 16), None, 2, 0.5, 2, 4),
        ),
        ({"size": 16, "do_flip_channel_order": True}, {}, by_hand((16, 16))[:, ::-1]),
        ({"size": 16}, {"image_size": "8", "image_filter": "nearest"}, by_hand((8, 8), None, 0)),
        ({"size": 16}, {"image_resize": 20}, by_hand((27, 20), (6, 2, 22, 18))),
        ({"size": 16}, {"image_scale": "1"}, by_hand((16, 16), scale=1)),
        ({"size": 16}, {"image_mean": "0"}, by_hand((16, 16), mean=0)),
        ({"size": 16, "do_flip_channel_order": True}, {"image_order": "rgb"}, by_hand((16, 16))),
        ({"size": 16}, {"image_mean": "0.5"}, by_hand((16, 16), mean=0.5)),
        ({"size": 16}, {"image_mean": "100", "image_std": "50"}, by_hand((16, 16), None, 2, 1, 100, 50)),
        ({"size": 16}, {"image_mean": "100", "image_scale": "1/50"}, by_hand((16, 16), None, 2, 1, 100, 50)),
    ],
)
def test_configs_as_the_hub_has_them_and_flags_over_them(one, config, flags, expected):
    got = one("float[n,3,h,w]", {"image_mean": MEAN, "image_std": STD} | config, **flags)
    assert got.shape == expected.shape
    assert np.allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "word"),
    [
        ({"size": 16, "do_pad": True, "pad_size": {"height": 20, "width": 20}}, "do_pad"),
        ({"size": 16, "do_thumbnail": True}, "do_thumbnail"),
        ({"size": {"max_height": 16, "max_width": 16}}, "size"),
        ({"size": 16, "do_normalize": True}, "image_mean"),
        ({"size": 16, "image_mean": 0.5, "image_std": 0}, "image_std"),
        ({"size": 24}, "--image-size 16x16"),
        ({"sampling_rate": 16000}, "nothing of pictures"),
    ],
)
def test_what_cannot_be_done_is_refused(one, config, word):
    with pytest.raises(InputError, match=word):
        one("float[1,3,16,16]", config)


def test_units_of_the_flags(one):
    def value(**flags):
        return one("float[1,1,4,4]", None, 200, **flags).max()

    assert value() == 200
    assert value(image_mean="0.5") == 199.5
    assert value(image_mean="0.5", image_std="0.25") == pytest.approx((200 / 255 - 0.5) / 0.25)
    assert value(image_mean="0.5", image_std="0.25", image_scale="1/100") == pytest.approx(6)
    assert value(image_mean="100", image_std="50") == 2
    assert value(image_mean="100", image_std="0.5", image_scale="1/10") == 20


@pytest.mark.parametrize(
    "declared",
    ["float[n,1,6,8]", "float[1,6,8,1]", "float[n,6,8]", "float[1,6,8]", "float[6,8]", "float[n,48]", "uint8[48]"],
)
def test_grey_pictures_in_every_shape(one, declared):
    grey = pattern(8, 6)[..., 0]
    got = one(declared, None, grey)
    assert got.shape == tuple(int(size) for size in declared.partition("[")[2][:-1].replace("n", "1").split(","))
    assert np.array_equal(got.ravel(), grey.ravel())


def test_colours_layouts_and_types(one):
    assert np.array_equal(one("uint8[1,37,50,3]"), PIXELS[None])
    assert np.array_equal(one("float16[3,h,w]", image_order="bgr"), PIXELS.transpose(2, 0, 1)[::-1])
    grey = np.asarray(Image.fromarray(PIXELS).convert("L").resize((28, 28), 2))
    assert np.array_equal(one("float[n,784]"), grey.reshape(1, -1))
    for declared, flags in (
        ("int8[1,3,4,4]", {}),
        ("uint8[1,3,4,4]", IMAGENET),
        ("float[n,50]", {}),
        ("float[1,7,8,8]", {}),
    ):
        with pytest.raises(InputError, match="'x'"):
            one(declared, **flags)


@pytest.mark.parametrize(
    ("dtype", "quantisation", "flags", "expected"),
    [
        ("int8", (1 / 255, -128), {}, 72),
        ("uint8", (1 / 128, 128), {}, 200),
        ("int8", (2.0, -100), {}, 0),
        ("int8", (0.01, 3), {"image_mean": "0.5", "image_std": "0.5"}, 60),
        ("uint8", (0.001, 3), {"image_scale": "1/255"}, 255),
    ],
)
def test_quantised_inputs(tmp_path, dtype, quantisation, flags, expected):
    tensors = {name: tflite_models.Tensor((1, 4, 4, 1), dtype, quantisation) for name in "xy"}
    model = tflite_models.save(tmp_path / "m.tflite", tensors, [tflite_models.add("x", "x", "y")], ["x"], ["y"])
    (row,) = fed(model, picture(tmp_path / "val/a.png", 200).parent, **flags).rows()
    assert (row.dtype, row.max()) == (dtype, expected)
    np.savez(tmp_path / "real.npz", x=np.full((1, 4, 4, 1), 7 * quantisation[0]))
    assert fed(model, tmp_path / "real.npz").rows()[0].max() == 7 + quantisation[1]


def test_arrays_of_levels_get_the_flags(one, tmp_path):
    expected = one("float[n,3,16,16]", image_resize=20, **IMAGENET)
    model = tmp_path / "onnx/m.onnx"
    for array in (PIXELS, PIXELS.transpose(2, 0, 1)):
        np.savez(tmp_path / "d.npz", pictures=array[None])
        assert np.array_equal(fed(model, tmp_path / "d.npz", image_resize=20, **IMAGENET).rows(), expected)
    np.savez(tmp_path / "d.npz", pictures=expected)
    with pytest.raises(InputError, match="leave out the --image flags"):
        fed(model, tmp_path / "d.npz", **IMAGENET)


def test_levels_in_the_columns_of_a_table_get_the_flags_too(tmp_path):
    (tmp_path / "t.csv").write_text("label,1x1,1x2,2x1,2x2\n7,0,51,102,255\n")
    got = fed(taking(tmp_path, "float[n,1,2,2] x"), tmp_path / "t.csv", image_scale="1/255")
    assert np.allclose(got.rows(), [[[[0, 0.2], [0.4, 1]]]])


def test_photos_are_turned_upright_and_have_previews(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    picture(tmp_path / "val/a.png", pattern(300, 200), exif=exif)
    (tmp_path / "val/b.png").write_text("no picture")
    got = fed(taking(tmp_path, "uint8[1,h,w,3] x"), tmp_path / "val")
    assert np.array_equal(got.rows()[0], np.rot90(pattern(300, 200), -1))
    broken, preview = got.dataset.previews([1, 0])
    assert broken.picture is None
    assert Image.open(io.BytesIO(base64.b64decode(preview.picture.partition(",")[2]))).size == (64, 96)


@pytest.mark.parametrize(("stem", "expected"), [("Pixel_", [1, 2, 3, 10]), ("feature", [1, 10, 2, 3])])
def test_only_numbered_pixels_are_put_in_order(tmp_path, stem, expected):
    (tmp_path / "t.csv").write_text(f"label,{stem}1,{stem}10,{stem}2,{stem}3\n7,1,10,2,3\n")
    assert fed(taking(tmp_path, "float[n,4] x"), tmp_path / "t.csv").rows()[0].tolist() == expected
