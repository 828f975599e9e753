"""Arrays as data sets, and how samples are dealt into batches."""

import threading
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from normcheck import InputError
from normcheck.datasets import pixels
from support.feeding import fed, feed_of, pattern, picture, request, taking
from support.models import npz
from support.running import eventually

X, LABELS = np.arange(20, dtype=np.float32).reshape(5, 4), np.array([2, 0, 1, 1, 10])


@pytest.fixture
def model(tmp_path):
    return taking(tmp_path, "float[n,4] x")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "label": LABELS},
        {"features": X.astype(">f8"), "Labels": LABELS[:, None].astype(np.float32)},
        {"X": np.asfortranarray(X), "label": np.eye(11, dtype=np.float32)[LABELS]},
        {"x": X.astype(np.int64).reshape(5, 2, 2), "label": LABELS.astype("S")},
        {"x": X[:, None], "y": LABELS.astype(np.uint8)},
        {"arr_0": X, "arr_1": LABELS},
    ],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_as_people_save_them(model, tmp_path, arrays, save):
    save(tmp_path / "d.npz", **arrays)
    got = fed(model, tmp_path / "d.npz", batch=2)
    assert (got.labels, got.rows()[0].dtype) == (LABELS.tolist(), np.float32)
    assert np.array_equal(got.rows(), X)
    assert [batch.rows for batch in got.batches] == [2, 2, 1]


def test_safetensors_names_and_other_kinds_of_labels(model, tmp_path):
    save_file({"x": X.astype(np.float16), "label": LABELS}, tmp_path / "d.safetensors", {"by": "test"})
    got = fed(model, tmp_path / "d.safetensors", limit=4)
    assert np.array_equal(got.rows(), [X[int(name.split()[1])] for name in got.names])
    assert sorted(got.labels) == [0, 1, 2, 10]
    got = fed(model, npz(tmp_path / "d.npz", x=X, label=["b", "a", "b", "c", "a"]))
    assert (got.labels, got.dataset.classes) == ([1, 0, 1, 2, 0], ["a", "b", "c"])
    assert fed(model, npz(tmp_path / "d.npz", x=X, label=LABELS % 2, classes=["z", "y"])).dataset.classes == ["z", "y"]
    masks = np.arange(30).reshape(5, 2, 3)
    for label, kind, shape in ((masks, "mask", (2, 3)), (masks[:, None], "mask", (2, 3)), (X / 7, "values", (4,))):
        got = fed(model, npz(tmp_path / "d.npz", x=X, label=label))
        assert (got.dataset.label_kind, got.labels) == (kind, label.reshape(5, *shape).tolist())
    assert fed(model, npz(tmp_path / "d.npz", x=X, label=LABELS / 3)).dataset.label_kind == "values"


@pytest.mark.parametrize(
    ("arrays", "word"),
    [
        ({"x": X, "label": LABELS[:4]}, "first axis"),
        ({"x": X[:0]}, "no samples"),
        ({"x": X[:, :3]}, r"\[3\]"),
        ({"x": X, "label": LABELS.astype(object)}, "Python objects"),
        ({"a": X, "b": X}, "all fit"),
        ({"x": X.astype(complex)}, "complex"),
    ],
)
def test_arrays_that_will_not_do(model, tmp_path, arrays, word):
    with pytest.raises(InputError, match=word):
        fed(model, npz(tmp_path / "d.npz", **arrays))


@pytest.mark.parametrize("name", ["d.npz", "d.safetensors", "d.zip", "d.parquet", "d.json", "d.csv", "d.pkl"])
def test_damaged_files_are_bad_input(model, tmp_path, name):
    save_file({"x": X}, tmp_path / "whole")
    for content in (npz(tmp_path / "w.npz", x=X).read_bytes()[:200], (tmp_path / "whole").read_bytes()[:-9], b""):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            fed(model, tmp_path / name)


def test_shapes_and_types_are_fitted_where_that_is_clear(tmp_path):
    def inputs(declared, array, **flags):
        return fed(taking(tmp_path, f"{declared} x"), npz(tmp_path / "d.npz", x=array), **flags).batches[0].inputs["x"]

    colour = pattern(5, 4)[None]
    assert inputs("float[n,1,h,w]", np.zeros((2, 8, 6))).shape == (2, 1, 8, 6)
    assert inputs("float[n,1,8,8]", np.zeros((2, 64))).shape == (2, 1, 8, 8)
    assert np.array_equal(inputs("float[n,3,4,5]", colour), colour.transpose(0, 3, 1, 2))
    assert np.array_equal(inputs("float[n,h,w,3]", colour.transpose(0, 3, 1, 2)), colour)
    cube = pattern(3, 3)[None]
    assert np.array_equal(inputs("float[n,3,3,3]", cube), cube)
    assert np.array_equal(inputs("float[n,3,3,3]", cube, layout=["NHWC"]), cube.transpose(0, 3, 1, 2))
    with pytest.raises(InputError, match=r"\[4, 6\]"):
        inputs("float[n,6,4]", np.zeros((2, 4, 6)))
    got = fed(taking(tmp_path, "int32[n,1] x"), npz(tmp_path / "d.npz", x=[1, 2.5, 3, 2**40]))
    assert (np.ravel(got.rows()).tolist(), list(got.unreadable)) == ([1, 3], [1, 3])


def test_fixed_open_and_absent_batches(tmp_path):
    data = npz(tmp_path / "d.npz", x=X, label=LABELS)

    def sizes(declared, output="float[?,?] y", **flags):
        got = fed(taking(tmp_path, f"{declared} x", output), data, **flags)
        assert [item.index for item in got.items] == list(range(5))
        return [(len(batch.items), batch.rows) for batch in got.batches]

    assert sizes("float[3,4]", batch=2) == sizes("float[n,4]", shape=["n=3"]) == [(3, 3), (2, 3)]
    assert np.array_equal(fed(taking(tmp_path, "float[3,4] x"), data).batches[1].inputs["x"], X[[3, 4, 4]])
    assert sizes("float[n,4]") == [(5, 5)]
    assert sizes("float[n,4]", "float[4] y") == [(1, 1)] * 5
    assert sizes("float[4]") == [(1, 0)] * 5
    assert sizes("float[8,4]") == [(5, 8)]


def test_several_inputs_and_those_that_are_missing(tmp_path):
    model, data = taking(tmp_path, "float[n,k] a, int64[n,k] b"), npz(tmp_path / "d.npz", b=X + 1, a=X, note=LABELS)
    inputs = fed(model, data).batches[0].inputs
    assert [(name, array.dtype, array[0, 0]) for name, array in inputs.items()] == [("a", "f4", 0), ("b", "i8", 1)]
    with pytest.raises(InputError, match=r"'b'.*--zero-missing"):
        fed(model, npz(data, a=X))
    assert np.array_equal(fed(model, data, zero_missing=True).batches[0].inputs["b"], np.zeros((5, 4)))


def test_unlike_shapes_go_apart_and_the_last_batch_may_be_only_unreadable(tmp_path):
    for name, width in zip("abcde", (4, 4, 6, 4, 4), strict=True):
        picture(tmp_path / "val" / f"{name}.png", size=(width, 4))
    (tmp_path / "val/z.png").touch()
    got = fed(taking(tmp_path, "float[n,3,h,w] x"), tmp_path / "val", batch=2)
    assert [[item.fed_size[0] for item in batch.items] for batch in got.batches] == [[4, 4], [6], [4, 4], []]
    assert list(got.batches[-1].unreadable) == [5]


def test_decoding_runs_a_little_ahead_in_order_and_ends_when_closed(tmp_path, monkeypatch):
    for number in range(40):
        picture(tmp_path / "val" / f"{number:02}.png", number, (128, 128))
    feed = feed_of(request(taking(tmp_path, "float[1,3,512,512] x"), tmp_path / "val"))
    opened, open_picture = [], pixels.open_picture
    monkeypatch.setattr(pixels, "open_picture", lambda *given: opened.append(given[1]) or open_picture(*given))
    batches = feed.batches()
    assert [next(batches).inputs["x"].max() for _ in range(8)] == list(range(8))
    eventually(lambda: len(opened) > 9)
    batches.close()
    assert len(opened) < 25
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("normcheck-decode")]


def test_a_large_file_is_never_whole_in_memory(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.zeros((256, 2**17), np.float32))
    job = request(taking(tmp_path, "float[1,k] x"), tmp_path / "d.npz")
    tracemalloc.start()
    try:
        assert sum(len(batch.items) for batch in feed_of(job).batches()) == 256
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
