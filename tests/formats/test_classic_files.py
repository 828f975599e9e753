"""Damage in Caffe, Darknet and Torch7 files is found before any runtime opens them."""

import pytest

from normcheck import InputError
from support import classic_models as classic
from support.classic_models import Module, values
from support.running import run_one

W, B = values(4, 4, 1, 1), values(4, seed=1)
PROTOTXT = """input: "data"  input_dim: 1  input_dim: 4  input_dim: 8  input_dim: 8
layer { name: "mix" type: "Convolution" bottom: "data" top: "c" convolution_param { num_output: 4 kernel_size: 1 } }
"""


def written(path, text):
    path.write_text(text)
    return path


def refusal(model, config=None):
    with pytest.raises(InputError) as caught:
        run_one(model, "opencv:cpu", config=config)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "word"),
    [
        (PROTOTXT, "--config"),
        (PROTOTXT[:-3], "line 2"),
        (PROTOTXT.replace('bottom: "data"', 'bottom: "date"'), "'date'"),
        ('layer { name: "first" type: "Data" top: "data" }', "training"),
        ("hello there", "Caffe"),
    ],
)
def test_a_bad_prototxt_is_refused(text, word, tmp_path):
    assert word in refusal(written(tmp_path / "net.prototxt", text))


def test_a_caffemodel_that_is_alone_foreign_or_cut_is_refused(tmp_path):
    classic.write_caffemodel(model := tmp_path / "weights.caffemodel", [("mix", [W, B])])
    assert ".prototxt" in refusal(model)
    assert "'blend'" in refusal(model, written(tmp_path / "a.prototxt", PROTOTXT.replace("mix", "blend")))
    model.write_bytes(model.read_bytes()[:-5])
    assert "truncated" in refusal(model, written(tmp_path / "b.prototxt", PROTOTXT))


def test_darknet_weights_that_are_absent_or_short_are_refused(tmp_path):
    cfg = written(tmp_path / "net.cfg", "[net]\nwidth=6\nheight=6\nchannels=4\n[convolutional]\nfilters=4\nsize=1\n")
    assert ".weights" in refusal(cfg)
    assert "96 bytes" in refusal(cfg, classic.darknet_weights(tmp_path / "short.weights", B[1:], W))


def test_a_cut_or_foreign_torch7_file_is_refused(tmp_path):
    whole = classic.torch7(tmp_path / "m.t7", Module("Sequential", Module("PReLU", weight=B))).read_bytes()
    for number, content in enumerate([whole[:-1], whole[: len(whole) // 2], b"4\n1\n3\nV 1\n13\nnn.Sequential\n"]):
        (path := tmp_path / f"{number}.t7").write_bytes(content)
        assert "Torch7" in refusal(path)
