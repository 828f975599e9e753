"""What must hold for any target, tensor file or pair of arrays. Every run tries the same examples."""

import base64
import io
import json
import math
from contextlib import suppress

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from normcheck import InputError
from normcheck.schema.spec import TensorFile
from normcheck.schema.targets import Target, known_targets
from normcheck.tensors.extent import least_elements
from normcheck.tensors.norms import measure, top_agreement
from normcheck.tensors.read import read_tensors
from normcheck.tensors.text import read_text

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
DTYPES = st.sampled_from(["f2", "f4", "f8", "i1", "i4", "i8", "u1", "u8", "?"]).map(np.dtype)
ARRAYS = st_numpy.arrays(DTYPES, st_numpy.array_shapes(min_dims=0, min_side=0, max_side=4))
WORDS = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,8}", fullmatch=True)
KEYS = {
    "precision": st.sampled_from(["f32", "F16", "bf16", "tf32"]),
    "index": st.integers(0, 9999).map("{:03}".format),
    "pool": WORDS,
    "env": WORDS,
}
HEADS = st.deferred(lambda: st.sampled_from([str(target) for target in known_targets()]))


@seeded
@given(HEADS, st.fixed_dictionaries({}, optional=KEYS), st.randoms())
def test_a_targets_canonical_form_ignores_order_case_and_spaces(head, keys, random):
    target = Target.parse(",".join([head, *(f"{key}={value}" for key, value in keys.items())]))
    pairs = [f" {key.upper()} = {value} " for key, value in random.sample(list(keys.items()), len(keys))]
    assert Target.parse(",".join([head.upper(), *pairs])) == target == Target.parse(str(target))
    assert (target.index, target.keys.get("pool")) == (int(keys.get("index", 0)), keys.get("pool"))
    assert target.precision == keys.get("precision", Target.parse(head).precision).lower()
    assert str(target).split(",") == [head, *sorted(str(target).split(",")[1:])]


@settings(seeded, max_examples=300)
@given(
    HEADS | st.text(),
    st.dictionaries(
        st.sampled_from([*KEYS, "threads", "optimize", "backend", "schedule"]) | st.text(max_size=3),
        st.sampled_from(["0", "1", "off", "halide", "\N{SUPERSCRIPT TWO}", "9" * 5000]) | st.text(max_size=8),
        max_size=2,
    ),
)
def test_any_text_is_refused_or_has_one_canonical_form(head, keys):
    try:
        target = Target.parse(",".join([head, *map("=".join, keys.items())]))
    except InputError:
        return
    assert Target.parse(str(target)) == target
    assert str(target).isprintable()


def saved(write, *arguments, **named):
    write(stream := io.BytesIO(), *arguments, **named)
    return stream.getvalue()


WRITERS = {
    ".npy": lambda array: saved(np.save, array.astype(array.dtype.newbyteorder(">"), order="F")),
    ".npz": lambda array: saved(np.savez_compressed, x=array),
    ".pb": lambda array: onnx.numpy_helper.from_array(array, "x").SerializeToString(),
    ".safetensors": lambda array: safetensors.numpy.save({"x": array}),
    ".json": lambda array: json.dumps([{"x": {"array": base64.b64encode(saved(np.save, array)).decode()}}]).encode(),
}


def read(folder, suffix, content):
    file, path = TensorFile(filename=f"x{suffix}", sha256="0" * 64), folder / "content"
    path.unlink(missing_ok=True)  # an earlier example may still have it mapped
    path.write_bytes(content)
    return least_elements(file, path), read_tensors(file, path)


@pytest.mark.parametrize("suffix", WRITERS)
@settings(seeded, max_examples=40)
@given(array=ARRAYS)
def test_a_tensor_file_gives_back_every_bit(suffix, tmp_path, array):
    least, [[entry]] = read(tmp_path, suffix, WRITERS[suffix](array))
    assert (entry.array.dtype, entry.array.shape, entry.array.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert least == array.size if suffix.startswith(".np") else least <= array.size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", WRITERS)
@settings(seeded, max_examples=60)
@given(array=ARRAYS, start=st.integers(0, 200), length=st.integers(0, 300), patch=st.binary(max_size=4))
def test_a_damaged_tensor_file_is_read_or_refused(suffix, tmp_path, array, start, length, patch):
    content = WRITERS[suffix](array)
    with suppress(InputError):
        _, sets = read(tmp_path, suffix, content[:start] + patch + content[start + length :])
        assert all(entry.array.dtype.isnative and entry.array.flags.c_contiguous for one in sets for entry in one)


def test_strings_that_are_no_text_are_refused(tmp_path):
    with pytest.raises(InputError, match="not a readable"):
        read(tmp_path, ".npy", saved(np.save, np.array([b"\xff"])))


@seeded
@given(array=st_numpy.arrays(DTYPES, st.integers(1, 12)), separator=st.sampled_from([" ", "\n", ", ", ";", "\t"]))
def test_numbers_as_text_come_back_exactly(tmp_path, array, separator):
    (tmp_path / "x.txt").write_text(separator.join(map(repr, array.tolist())))
    np.testing.assert_array_equal(read_text(tmp_path / "x.txt", array.dtype, array.size), array, strict=True)


@settings(seeded, max_examples=200)
@given(text=st.text("0123456789.,;e-+ \n\t#[]nafity") | st.text(), dtype=DTYPES, count=st.none() | st.integers(1, 4))
def test_any_text_is_read_or_refused(tmp_path, text, dtype, count):
    (tmp_path / "x.txt").write_text(text, encoding="utf-8")
    with suppress(InputError):
        assert read_text(tmp_path / "x.txt", dtype, count).dtype == dtype


@st.composite
def outputs(draw):
    """Two arrays of up to several blocks, with a few unusual elements anywhere."""
    dtype = np.dtype(draw(st.sampled_from(["f2", "f4", "f8", "i4", "u1"])))
    size = draw(st.integers(1, 20) | st.sampled_from([8191, 8192, 8193, 70_000]))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    expected = random.uniform(0 if dtype.kind == "u" else -100, 100, size)
    got = expected + random.uniform(0, draw(st.sampled_from([0, 1e-4, 50])), size)
    pair = got.astype(dtype), expected.astype(dtype)
    unusual = st_numpy.from_dtype(np.dtype("f4") if dtype == "f8" else dtype)
    for sides, place, value in draw(
        st.lists(st.tuples(st.sampled_from([[0], [1], [0, 1]]), st.integers(0, size - 1), unusual), max_size=4)
    ):
        for side in sides:
            pair[side][place] = value
    return pair


@pytest.mark.filterwarnings("ignore:invalid value")
@settings(seeded, max_examples=200)
@given(outputs())
def test_the_norms_are_those_of_plain_numpy(pair):
    found = measure(*pair, (1e-3, 1e-5))
    got, expected = (side.astype(np.float64) for side in pair)
    finite = np.isfinite(got) & np.isfinite(expected)
    wrong = ~finite & ~np.isclose(got, expected, equal_nan=True)
    assert (found.compared, found.nonfinite_mismatches) == (finite.sum(), wrong.sum())
    if not finite.any():
        return
    g, e = got[finite], expected[finite]
    d, norm = np.abs(g - e), np.linalg.norm
    assert found.worst == (wrong.argmax() if wrong.any() else np.flatnonzero(finite)[d.argmax()])
    assert (found.linf, found.max_expected) == (d.max(), np.abs(e).max())
    assert found.outside == np.count_nonzero(~np.isclose(g, e, rtol=1e-3, atol=1e-5))
    assert math.isclose(found.l1, d.mean())
    assert math.isclose(found.l2_rel, norm(d) / norm(e) if norm(e) else math.inf if d.any() else 0)
    assert found.cosine == (pytest.approx(g @ e / norm(g) / norm(e), abs=1e-9) if norm(g) and norm(e) else None)


@seeded
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(2, 50), st.integers(1, 6))
def test_top_k_agreement_is_that_of_sorting(seed, rows, classes, k):
    got, expected = np.random.default_rng(seed).standard_normal((2, rows, classes))
    shared = [len({*g.argsort()[-k:]} & {*e.argsort()[-k:]}) for g, e in zip(got, expected, strict=True)]
    assert top_agreement(got, expected, k) == pytest.approx(np.mean(shared) / min(k, classes))
