"""Each form of a decoder is wired from its file, and then decodes as the model's formula says."""

import numpy as np
import onnx
import pytest

from normcheck import InputError
from normcheck.formats.onnx import folding
from normcheck.runtimes.decoder import Decoder, Part, in_pieces
from normcheck.schema.targets import Target
from support import decoders, models
from support.decoders import decoder
from support.running import plan_of

FORMS = {
    "with positions": {},
    "without positions": {"position_ids": False},
    "merged": {"merged": True},
    "no cache": {"cache": None},
    "no cache, fixed": {"cache": None, "per_call": 24},
    "GenAI": {"cache": "genai", "position_ids": False},
    "GenAI, fixed": {"cache": "genai", "slots": 32},
    "fixed, one token": {"slots": 31, "per_call": 1},
    "fixed, four tokens": {"slots": 28, "per_call": 4},
    "only new entries": {"cache": "new"},
    "only new entries, fixed": {"cache": "new", "slots": 28, "per_call": 4},
    "in place": {"cache": "in place", "slots": 32},
    "in place, four tokens": {"cache": "in place", "slots": 32, "per_call": 4},
    "sliding": {"cache": "slides", "slots": 32, "per_call": 1},
    "last logits only": {"last_only": True},
}
TEXT = [5, 80, 17, 33, 2, 61, 44, 9, 70, 21, 3]


def decoder_of(path, target="onnxruntime:cpu", **options):
    target, parts = Target.parse(target), []
    for part in plan_of(path, target, generate=4, **options).model.parts:
        adapter = target.adapter(part.setup(target, part.first_inputs(TEXT)))
        adapter.load()
        adapter.prepare()
        parts.append(Part(adapter, part.wiring))
    return Decoder(parts)


def assert_decodes(found):
    expected = decoders.logits(decoders.weights(), TEXT)

    def feed(tokens, rows, restarts):
        if restarts:
            found.restart(clears=False)
        return found.feed(tokens, rows).copy()

    for most in (1, 3, len(TEXT)):
        np.testing.assert_allclose(np.concatenate([*in_pieces(feed, TEXT, 4, most)]), expected[4:], atol=1e-4)
        assert found.oddity() is None


@pytest.mark.parametrize("form", FORMS)
def test_a_form_decodes_as_the_formula_says(form, tmp_path):
    assert_decodes(decoder_of(decoder(tmp_path / "m.onnx", **FORMS[form])))


@pytest.mark.parametrize("name", ["decoder_model.onnx", "decoder_with_past_model.onnx"])
def test_either_of_two_files_finds_the_other(name, tmp_path):
    decoders.two_files(tmp_path)
    assert len(plan_of(tmp_path / name, "openvino:cpu", generate=4).model.parts) == 2
    assert_decodes(decoder_of(tmp_path / name))


def test_openvino_decodes_with_its_own_state_and_with_ours(original, tmp_path):
    assert_decodes(decoder_of(decoders.stateful(original, tmp_path / "m.xml"), "openvino:cpu"))
    assert_decodes(decoder_of(original, "openvino:cpu"))


def test_a_runtime_may_write_over_its_last_outputs(tmp_path):
    assert_decodes(decoder_of(decoder(tmp_path / "m.onnx", "slides", slots=32, per_call=4), "openvino:cpu"))


def test_a_token_whose_entries_are_zeros_is_no_gap_in_the_cache(tmp_path):
    found = decoders.weights()
    found["embed"][80], found["place"][:] = 0, 0
    fixed = decoder_of(decoder(tmp_path / "m.onnx", found=found, slots=31, per_call=1))
    fixed.feed([80, 5, 80, 6])
    assert fixed.oddity() is None


def test_a_config_beside_the_model_shortens_its_context(tmp_path):
    (tmp_path / "config.json").write_text('{"n_positions": 20, "max_seq_len": null}')
    path = decoder(tmp_path / "m.onnx")
    assert [plan_of(path, "openvino:cpu", generate=2, context=n).language.window for n in (None, 30, 99)] == [
        20,
        30,
        64,
    ]


def test_shapes_fix_a_growing_cache(original):
    shapes = {"sequence_length": [2], "past_sequence_length": [30]}
    assert plan_of(original, "openvino:cpu", generate=4, shapes=shapes).model.wiring.slots == 30
    assert_decodes(decoder_of(original, shapes=shapes))


def renamed(source, path, names):
    model = onnx.load(source)
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    onnx.save(model, path)
    return path


def test_names_that_say_nothing_are_paired_by_the_graph(original, tmp_path):
    graph = onnx.load(original).graph
    names = {value.name: f"a{n}" for n, value in enumerate(graph.input) if "mask" not in value.name and n != 2}
    names |= {value.name: f"b{9 - n}" for n, value in enumerate(graph.output)}
    assert_decodes(decoder_of(renamed(original, tmp_path / "m.onnx", names)))


@pytest.mark.parametrize(
    ("signature", "named"),
    [
        ("int64[1,n] input_ids, float[1,n,8] encoder_hidden_states", "encoder_hidden_states"),
        ("int64[1,n] input_ids, float[1,2,p,8] past_key", "past_key"),
        ("int64[1,n] input_ids, int64[1] mystery", "mystery"),
        ("float[1,n,8] inputs_embeds", "inputs_embeds"),
    ],
)
def test_an_input_that_is_not_understood_is_named(signature, named, tmp_path):
    path = models.save(
        tmp_path / "m.onnx", f"({signature}) => (float[1,n,8] logits) {{ logits = Cast<to=1>({named}) }}"
    )
    with pytest.raises(InputError, match=f"'{named}'.*not understood"):
        plan_of(path, "openvino:cpu", generate=4)


def test_an_open_size_of_the_cache_is_asked_for(tmp_path):
    model = onnx.load(decoder(tmp_path / "m.onnx", "genai"))
    del model.graph.value_info[:]
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match="--shape 'kv_cache_dim="):
        plan_of(tmp_path / "m.onnx", "openvino:cpu", generate=4)
    assert_decodes(decoder_of(tmp_path / "m.onnx", shapes={"kv_cache_dim": [decoders.HEAD]}))


@pytest.mark.parametrize(("form", "longest"), [({}, 64), ({"slots": 31, "per_call": 1}, 32), (FORMS["in place"], 32)])
def test_the_longest_text_is_known_and_runs(form, longest, tmp_path):
    path = decoder(tmp_path / "m.onnx", **form)
    (prompts := tmp_path / "p.jsonl").write_text(f"{TEXT}")
    steps = longest - len(TEXT) + 1
    with pytest.raises(InputError, match=f"Lower --generate to {steps}"):
        plan_of(path, "openvino:cpu", {"prompts": prompts}, generate=steps + 1)
    text = (TEXT * 6)[:longest]
    np.testing.assert_allclose(decoder_of(path).feed(text)[0], decoders.logits(decoders.weights(), text)[-1], atol=1e-4)


def test_folding_weights_changes_no_value(tmp_path, monkeypatch):
    monkeypatch.setattr(folding, "_PART_ELEMENTS", 50)
    weight = np.random.default_rng(0).normal(size=(20, 9)).astype(np.float16)
    nodes = "{ wide = Cast<to=1>(w) turned = Transpose(wide) y = MatMul(x, turned) }"
    model = onnx.load(models.save(tmp_path / "m.onnx", f"(float[1,9] x) => (float[1,20] y) {nodes}"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    folding.fold_weights(model, tmp_path / "folded")
    [folded] = model.graph.initializer
    assert [node.op_type for node in model.graph.node] == ["MatMul"]
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(folded, str(tmp_path)), weight.T.astype(np.float32), strict=True
    )
