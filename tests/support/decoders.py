"""A tiny decoder with grouped-query attention, in each of the forms that exporters write, and with faults to plant."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WORDS = [f"w{number}" for number in range(90)] + ["<b>", "=cmd", "`x`", "@all", "</pre>", "[unk]"]
VOCABULARY, WIDTH, HEADS, GROUPS, HEAD, LAYERS, POSITIONS = len(WORDS), 32, 4, 2, 8, 2, 64


def weights(seed=0, vocabulary=VOCABULARY, positions=POSITIONS, sharpness=3.0):
    """Random weights at which attention matters, and the logits are about as peaked as a trained model's."""
    random = np.random.default_rng(seed)

    def matrix(rows, columns, gain=1.0):
        return (random.normal(size=(rows, columns)) * gain / np.sqrt(rows)).astype(np.float32)

    found = {"embed": matrix(vocabulary, WIDTH, vocabulary**0.5), "place": matrix(positions, WIDTH, positions**0.5)}
    for n in range(LAYERS):
        found |= {
            f"q{n}": matrix(WIDTH, WIDTH),
            f"k{n}": matrix(WIDTH, GROUPS * HEAD),
            f"o{n}": matrix(WIDTH, WIDTH, 2),
        }
        found |= {f"v{n}": matrix(WIDTH, GROUPS * HEAD), f"up{n}": matrix(WIDTH, WIDTH)}
    return found | {"head": matrix(WIDTH, vocabulary, sharpness)}


def quantised(found, bits):
    """The weights rounded to so many bits, column by column."""
    top = 2 ** (bits - 1) - 1
    steps = {name: np.abs(x).max(0).clip(1e-9) / top for name, x in found.items()}
    return {name: (np.round(x / steps[name]) * steps[name]).astype(np.float32) for name, x in found.items()}


def logits(found, tokens):
    """What the model means, in numpy: one row for each token."""

    def normal(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    count = len(tokens)
    x = found["embed"][tokens].astype(np.float64) + found["place"][:count]
    for n in range(LAYERS):
        q, k, v = ((normal(x) @ found[f"{w}{n}"]).reshape(count, -1, HEAD).transpose(1, 0, 2) for w in "qkv")
        k, v = (np.repeat(one, HEADS // GROUPS, 0) for one in (k, v))
        scores = np.exp(q @ k.transpose(0, 2, 1) / HEAD**0.5) * np.tri(count)
        x = x + (scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(count, -1) @ found[f"o{n}"]
        x = x + np.tanh(normal(x) @ found[f"up{n}"])
    return normal(x) @ found["head"]


def greedy(found, prompt, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(logits(found, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


class _Graph:
    def __init__(self, prefix=""):
        self.nodes, self._prefix = [], prefix

    def __call__(self, operator, *inputs, out=None, name=None, **attributes):
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        outputs = out if isinstance(out, list) else [out or f"{self._prefix}t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(operator, names, outputs, name or f"{outputs[0]}_node", **attributes))
        return outputs[0]

    def _constant(self, value):
        array = np.asarray(value)
        return self("Constant", value=numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array))


def _body(g, cache, position_ids, fault, when, last_only, names):
    """`cache` is None, "grows", "new" (it gives only new entries), "in place", "slides" or "genai"."""
    count = g("Gather", g("Shape", "input_ids"), 1)
    held = g("Gather", g("Shape", "past_key_values.0.key"), 2) if cache else g("Identity", 0)
    past = g("Sub", g("ReduceSum", "attention_mask", keepdims=0), count)
    is_late = g("GreaterOrEqual", past, when)
    positions = "position_ids" if position_ids else g("Unsqueeze", g("Range", past, g("Add", past, count), 1), [0])
    if fault == "position":
        positions = g("Add", positions, g("Cast", is_late, to=TensorProto.INT64), name="planted")
    x = g("Add", g("Gather", "embed", "input_ids"), g("Gather", "place", positions))
    first = past if cache == "in place" else held
    rows = g("Unsqueeze", g("Range", first, g("Add", first, count), 1), [1])
    columns = g("Range", 0, held if cache == "in place" else g("Add", held, count), 1)
    seen = g("LessOrEqual", columns, rows)
    if fault == "mask":
        seen = g("And", seen, g("Not", g("And", is_late, g("Less", columns, 3), name="planted")))
    if fault != "unused slots":
        given = g("Pad", "attention_mask", [0, POSITIONS, 0, 0]) if cache == "slides" else "attention_mask"
        given = g("Slice", given, g("Neg", g("Shape", columns)), [2**31], [1])
        seen = g("And", seen, g("Cast", given, to=TensorProto.BOOL))
    bias = g("Where", seen, 0.0, -1e4)

    def normal(x):
        return g("LayerNormalization", x, np.ones(WIDTH))

    def heads(x):
        return g("Transpose", g("Reshape", x, [1, 0, -1, HEAD]), perm=[0, 2, 1, 3])

    def remembered(new, n, side):
        old, present = f"past_key_values.{n}.{side}", names(f"present.{n}.{side}")
        if cache == "in place":
            places = g("Expand", g("Reshape", rows, [1, 1, -1, 1]), g("Shape", new))
            whole = g("ScatterElements", old, places, new, axis=2)
        else:
            whole = g("Concat", old, new, axis=2) if cache else new
        given = {
            "new": new,
            "slides": cache == "slides" and g("Slice", whole, g("Unsqueeze", count, [0]), [2**31], [2]),
        }.get(cache, whole)
        if fault == "update" and (n, side) == (1, "key"):
            is_new = g("Unsqueeze", g("GreaterOrEqual", g("Range", 0, g("Gather", g("Shape", given), 2), 1), past), [1])
            given = g("Where", g("And", is_late, is_new), 0.0, given, out=present, name="planted")
        elif fault == "growth" and (n, side) == (1, "key"):
            g("Slice", given, [2], [2**31], [2], out=present)
        else:
            g("Identity", given, out=present)
        return g("Gather", whole, np.arange(HEADS) // (HEADS // GROUPS), axis=1)

    for n in range(LAYERS):
        q, k, v = (g("MatMul", normal(x), f"{w}{n}") for w in "qkv")
        if cache == "genai":
            last = g("Cast", g("Sub", g("ReduceSum", "attention_mask", [1], keepdims=0), 1), to=TensorProto.INT32)
            total = g("Cast", g("Gather", g("Shape", "attention_mask"), 1), to=TensorProto.INT32)
            olds, news = (
                [f"{kind}.{n}.{side}" for side in ("key", "value")] for kind in ("past_key_values", "present")
            )
            sizes = {"num_heads": HEADS, "kv_num_heads": GROUPS, "domain": "com.microsoft"}
            mixed = g("GroupQueryAttention", q, k, v, *olds, last, total, out=[f"mixed{n}", *news], **sizes)
        else:
            k, v = remembered(heads(k), n, "key"), remembered(heads(v), n, "value")
            scores = g("Mul", g("MatMul", heads(q), g("Transpose", k, perm=[0, 1, 3, 2])), HEAD**-0.5)
            mixed = g("MatMul", g("Softmax", g("Add", scores, bias), name=f"softmax{n}{names('')}"), v)
            mixed = g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [1, -1, WIDTH])
        x = g("Add", x, g("MatMul", mixed, f"o{n}"))
        x = g("Add", x, g("Tanh", g("MatMul", normal(x), f"up{n}"), name=f"tanh{n}{names('')}"))
    g("MatMul", normal(g("Slice", x, [-1], [2**31], [1]) if last_only else x), "head", out=names("logits"))


def decoder(
    path,
    cache="grows",
    *,
    found=None,
    position_ids=True,
    slots=None,
    per_call=None,
    merged=False,
    last_only=False,
    fault=None,
    when=1,
):
    """Write the model. A `fault` sets in once the cache holds `when` tokens."""
    found, g = found or weights(), _Graph()
    count, vocabulary = per_call or "sequence_length", found["head"].shape[1]
    grown = slots + per_call if slots and per_call else "total_sequence_length"
    in_place = slots and cache in ("in place", "genai")
    made = slots if in_place or cache == "slides" else count if cache == "new" else grown
    head = "kv_cache_dim" if cache == "genai" else HEAD
    sides = [f"{n}.{side}" for n in range(LAYERS) for side in ("key", "value")]

    def value(name, *shape, dtype=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, dtype, ["batch_size", *shape])

    def outputs(names):
        scores = value(names("logits"), 1 if last_only else count, vocabulary)
        return [scores, *(value(names(f"present.{side}"), GROUPS, made, head) for side in sides)]

    length = slots if in_place or cache == "slides" else grown if cache else count
    ids = {"input_ids": count, "attention_mask": length} | ({"position_ids": count} if position_ids else {})
    inputs = [value(name, size, dtype=TensorProto.INT64) for name, size in ids.items()]
    inputs += [value(f"past_key_values.{s}", GROUPS, slots or "past_sequence_length", head) for s in sides if cache]
    if merged:
        branches = {}
        for branch, its_cache in (("then_branch", cache), ("else_branch", None)):
            inner, names = _Graph(branch), lambda name, branch=branch: name + branch
            _body(inner, its_cache, position_ids, fault, when, last_only, names)
            branches[branch] = helper.make_graph(inner.nodes, branch, [], outputs(names))
        g("If", "use_cache_branch", out=[one.name for one in outputs(str)], **branches)
        inputs.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    else:
        _body(g, cache, position_ids, fault, when, last_only, str)
    needed, nodes = {one.name for one in outputs(str)}, []
    for node in reversed(g.nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.insert(0, node)
    declared = [value(f"mixed{n}", count, WIDTH) for n in range(LAYERS) if cache == "genai"]
    stored = [numpy_helper.from_array(x, name) for name, x in found.items()]
    graph = helper.make_graph(nodes, "decoder", inputs, outputs(str), stored, value_info=declared)
    opsets = [helper.make_opsetid("", 18), *[helper.make_opsetid("com.microsoft", 1)] * (cache == "genai")]
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path


def two_files(folder):
    decoder(folder / "decoder_with_past_model.onnx", per_call=1)
    return decoder(folder / "decoder_model.onnx", None)


def stateful(source, path):
    """The model as an IR that keeps its cache itself."""
    import openvino
    from openvino.passes import MakeStateful, Manager

    model = openvino.Core().read_model(source)
    pasts = [one.any_name for one in model.inputs if "past" in one.any_name]
    model.reshape({name: [1, GROUPS, -1, HEAD] for name in pasts})
    passes = Manager()
    passes.register_pass(MakeStateful({name: name.replace("past_key_values", "present") for name in pasts}))
    passes.run_passes(model)
    openvino.save_model(model, path, compress_to_fp16=False)
    return path


def tokenizer(folder):
    """One token for each of `WORDS`."""
    import json

    model = {"type": "WordLevel", "vocab": {word: n for n, word in enumerate(WORDS)}, "unk_token": "[unk]"}
    content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder / "tokenizer.json"
