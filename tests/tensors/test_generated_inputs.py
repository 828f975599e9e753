import numpy as np
import pytest

from normcheck import InputError, Options
from normcheck.plan import make_plan
from normcheck.plan.request import make_request
from support import models


def cases_of(model, **options):
    job = make_request(model, ["onnx:cpu"], Options(**options))
    return {sample.label: sample.inputs for sample in make_plan(job.spec, job.locate).samples}


@pytest.fixture
def encoder(tmp_path):
    text = """(int64[batch,seq] words, int32[batch,seq] kinds, int64[batch,seq] places, int64[batch,seq] keep)
              => (float[batch,seq,2] y) {
        flat = Cast<to=6>(words)
        a = Gather(vocabulary, flat)
        b = Gather<axis=1>(two, kinds)
        shifted = Add(places, offset)
        c = Gather(positions, shifted)
        k = Cast<to=1>(keep)
        hidden = Sub(one, k)
        y = Add(a, c) }"""
    tables = {"vocabulary": (50, 2), "two": (9, 2), "positions": (6, 2)}
    weights = {name: np.ones(shape, np.float32) for name, shape in tables.items()}
    return models.save(tmp_path / "m.onnx", text, weights | {"offset": np.int64(2), "one": np.float32(1)})


def test_ids_fill_the_table_that_they_index_and_stay_inside_it(encoder):
    for inputs in cases_of(encoder, shapes={"seq": [500]}).values():
        spans = {name: (inputs[name].min(), inputs[name].max()) for name in ("words", "kinds", "places")}
        assert spans == {"words": (0, 49), "kinds": (0, 1), "places": (0, 3)}
        assert inputs["kinds"].dtype == np.int32


@pytest.mark.parametrize("batch", [1, 2, 5])
def test_a_mask_is_tokens_then_padding(batch, encoder):
    for inputs in cases_of(encoder, shapes={"batch": [batch]}).values():
        mask = inputs["keep"]
        assert set(np.unique(mask)) == {0, 1}
        assert mask[:, 0].all()
        assert (np.diff(mask) <= 0).all()


def test_one_inputs_shape_binds_the_others(encoder):
    assert {x.shape for x in cases_of(encoder)["generated"].values()} == {(2, 16)}
    assert {x.shape for x in cases_of(encoder, shapes={"kinds": [3, 7]})["generated"].values()} == {(3, 7)}
    with pytest.raises(InputError, match=r"'seq'.*7.*8"):
        cases_of(encoder, shapes={"kinds": [3, 7], "words": [3, 8]})


def test_open_channels_come_from_the_weights(tmp_path):
    weights = {"w": np.ones((4, 5, 1, 1), np.float32)}
    model = models.save(tmp_path / "m.onnx", "(float[n,c,h,w_] x) => (float[n,4,h,w_] y) { y = Conv(x, w) }", weights)
    assert cases_of(model)["generated"]["x"].shape == (2, 5, 64, 64)


def test_floats_are_signed_and_follow_the_seed(tmp_path):
    model = models.two_outputs(tmp_path / "m.onnx")
    cases = cases_of(model)
    x = cases["generated"]["x"]
    assert x.min() < 0 < x.max()
    assert np.array_equal(x, cases_of(model)["generated"]["x"])
    assert not np.array_equal(x, cases_of(model, seed=1)["generated"]["x"])
    assert not np.array_equal(x, cases["redrawn"]["x"])
    assert np.allclose(cases["scaled"]["x"], x * 0.1)


def test_every_set_stays_inside_a_range(tmp_path, encoder):
    for inputs in cases_of(encoder, ranges={"words": (5, 6)}).values():
        assert set(np.unique(inputs["words"])) == {5, 6}
    for inputs in cases_of(models.two_outputs(tmp_path / "f.onnx"), ranges={"*": (100, 200)}).values():
        assert 100 <= inputs["x"].min() < inputs["x"].max() <= 200


def test_a_real_transformer(minilm):
    inputs = cases_of(minilm)["generated"]
    assert 1000 < inputs["input_ids"].max() < 30522
    assert set(np.unique(inputs["token_type_ids"])) == set(np.unique(inputs["attention_mask"])) == {0, 1}
