"""Write a tiny language model with a cache, a 4-bit copy, a copy with a bug, a tokenizer, prompts and texts."""

import json
import logging
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

GRAMMAR = "the|a old|red|small|quiet fox|boat|clock|train waits|turns|sings near|behind the|a mill|bridge|tower ."
CHOICES = [words.split("|") for words in GRAMMAR.split()]
WORDS = [*dict.fromkeys(word for words in CHOICES for word in words), "[unk]"]
WIDTH, POSITIONS = 32, 64
# One layer of attention, with one head. The bug sets in once the cache holds `onset` tokens.
GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
decoder (int64[1, n] input_ids, int64[1, n] position_ids,
         float[1, 1, past, 32] past_key, float[1, 1, past, 32] past_value)
    => (float[1, n, size] logits, float[1, 1, total, 32] present_key, float[1, 1, total, 32] present_value)
    <int64[1] one = {1}, float hidden = {-10000.0}>
{
    held = Shape <start = 2, end = 3> (past_key)
    is_late = GreaterOrEqual(held, onset)
    slip = Cast <to = 7> (is_late)
    [next_position] places = Add(position_ids, slip)
    word = Gather(words, input_ids)
    place = Gather(positions, places)
    x = Add(word, place)
    heads = Unsqueeze(x, one)
    [query] q = MatMul(heads, wq)
    [key] k = MatMul(heads, wk)
    [value] v = MatMul(heads, wv)
    present_key = Concat <axis = 2> (past_key, k)
    present_value = Concat <axis = 2> (past_value, v)
    keys = Transpose <perm = [0, 1, 3, 2]> (present_key)
    scores = MatMul(q, keys)
    shape = Shape(scores)
    zeros = ConstantOfShape(shape)
    all_hidden = Add(zeros, hidden)
    first_hidden = Add(held, one)
    diagonal = Squeeze(first_hidden)
    future = Trilu(all_hidden, diagonal)
    masked = Add(scores, future)
    weights = Softmax(masked)
    mixed = MatMul(weights, present_value)
    attended = Squeeze(mixed, one)
    y = Add(x, attended)
    [head] logits = MatMul(y, head)
}
"""
random = np.random.default_rng(0)


def text():
    return " ".join(random.choice(words) for _ in range(3) for words in CHOICES)


def model(weights, onset=POSITIONS):
    made = parser.parse_model(GRAPH)
    arrays = {name: x.astype(np.float32) for name, x in weights.items()} | {"onset": np.array([onset])}
    made.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return made


def trained_head(weights):
    """Only the last layer is trained, by gradient descent on what the random ones before it give."""
    session = onnxruntime.InferenceSession(model(weights | {"head": np.eye(WIDTH)}).SerializeToString())
    texts = np.array([[WORDS.index(word) for word in text().split()] for _ in range(100)])
    empty = np.zeros((1, 1, 0, WIDTH), np.float32)
    feed = {"position_ids": np.arange(texts.shape[1])[None], "past_key": empty, "past_value": empty}
    features = np.concatenate([session.run(["logits"], feed | {"input_ids": ids[None]})[0][0, :-1] for ids in texts])
    wanted, head = np.eye(len(WORDS))[texts[:, 1:].ravel()], np.zeros((WIDTH, len(WORDS)))
    for _ in range(300):
        chances = np.exp(features @ head)
        head -= features.T @ (chances / chances.sum(1, keepdims=True) - wanted) / len(wanted)
    return head


weights = {"words": random.normal(size=(len(WORDS), WIDTH)), "positions": random.normal(size=(POSITIONS, WIDTH))}
weights |= {name: random.normal(size=(WIDTH, WIDTH)) / 12 for name in ("wq", "wk", "wv")}
weights["head"] = trained_head(weights)
onnx.save(model(weights), "model.onnx")
onnx.save(model(weights, onset=8), "model_bug.onnx")
logging.disable()
quantiser = MatMulNBitsQuantizer(model(weights), block_size=32, is_symmetric=True)
quantiser.process()
quantiser.model.save_model_to_file("model_q4.onnx")

vocabulary = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "[unk]"}
tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": vocabulary}
Path("tokenizer.json").write_text(json.dumps(tokenizer))
Path("prompts.txt").write_text("the old fox\na quiet train sings behind\n")
Path("texts.txt").write_text("".join(f"{text()}\n" for _ in range(200)))
