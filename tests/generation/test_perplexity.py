"""Perplexity against the model's formula, and its gate."""

import json

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

from support import decoders
from support.decoders import POSITIONS, WORDS, decoder, quantised, weights
from support.running import plan_of


@pytest.fixture(scope="module")
def texts():
    """Sampled from the model itself, so that any other model is worse on them. One is longer than its context."""
    random, found, own = np.random.default_rng(0), [], weights()
    for length in random.integers(20, 40, 30):
        tokens = [int(random.integers(90))]
        while len(tokens) < length:
            tokens.append(int((decoders.logits(own, tokens)[-1] + random.gumbel(size=len(WORDS))).argmax()))
        found.append(tokens)
    return [*found, [token for text in found[:4] for token in text]]


def perplexity(found, texts):
    losses = []
    for window in (text[start : start + POSITIONS] for text in texts for start in range(0, len(text), POSITIONS)):
        logits = decoders.logits(found, window)[:-1]
        losses += list(np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), window[1:]])
    return np.exp(np.mean(losses))


def spelt(tokens):
    return " ".join(WORDS[token] for token in tokens)


def test_it_is_the_formulas_and_its_gate_takes_a_share(texts, original, generate, tmp_path):
    (data := tmp_path / "d.jsonl").write_text("\n".join(json.dumps({"text": spelt(one)}) for one in [*texts, [], [3]]))
    decoders.tokenizer(tmp_path)
    coarse = decoder(tmp_path / "m.onnx", found=quantised(weights(), 4))
    options = {"generate": None, "files": {"dataset": data}, "original": original}
    run = generate(coarse, **options)
    [metric] = run.metrics
    assert (run.outcome, metric.name, run.device_check.outcome) == ("mismatch", "perplexity", "pass")
    assert metric.value == pytest.approx(perplexity(quantised(weights(), 4), texts), rel=1e-5)
    assert metric.reference == pytest.approx(perplexity(weights(), texts), rel=1e-5)
    assert (metric.drop, metric.max_drop) == pytest.approx((metric.value - metric.reference, 0.01 * metric.reference))
    assert generate(coarse, metrics=["Perplexity"], max_drop=1, **options).outcome == "pass"


def test_a_few_long_texts_decide_on_a_fixed_cache(texts, original, generate, tmp_path):
    np.savez(data := tmp_path / "d.npz", input_ids=[one[:20] for one in texts[:10]])
    fixed = decoder(tmp_path / "m.onnx", slots=28, per_call=4)
    run = generate(fixed, original=original, generate=None, metrics=["perplexity"], files={"dataset": data})
    assert run.outcome == "pass"
    assert run.metrics[0].value == pytest.approx(perplexity(weights(), [one[:20] for one in texts[:10]]), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.txt", "w1 w2\r\n\r\nw3 w4 w5\r\n"),
        ("d.csv", "Text;label\nw1 w2;a\n;b\nw3 w4 w5;c\n"),
        ("d.jsonl", '{"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0]}\n{"input_ids": [3, 4, 5]}'),
    ],
)
def test_each_format_gives_the_same_windows(name, content, original, tmp_path):
    (tmp_path / name).write_text(content, newline="")
    files = {"dataset": tmp_path / name, "tokenizer": decoders.tokenizer(tmp_path)}
    language = plan_of(original, "openvino:cpu", files, metrics=["perplexity"]).language
    assert [tokens for _, tokens in language.windows()] == [[1, 2], [3, 4, 5]]


def test_it_does_not_vouch_for_a_cache_that_it_never_reads(texts, original, generate, tmp_path):
    quantize_dynamic(decoder(tmp_path / "f.onnx", fault="position"), faulty := tmp_path / "m.onnx", reduce_range=True)
    np.savez(data := tmp_path / "d.npz", input_ids=[one[:20] for one in texts])
    run = generate(faulty, original=original, generate=None, max_drop=0.5, files={"dataset": data})
    assert (run.metrics[0].passed, run.outcome) == (True, "inconclusive")
