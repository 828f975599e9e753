"""Mends for the known gaps of ONNX's evaluator. It gets them where it is asked for the right answer."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, defs, helper
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "ai.onnx.preview", "ai.onnx.preview.training")
_USUAL_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def mends(model: ModelProto, libraries: Sequence[str] = ()) -> list[type[OpRun]]:
    """The classes that replace the evaluator's own for this model. `libraries` hold ONNX Runtime's custom operators."""
    opset = next((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), 99)
    found = [_named(name, _WithLengths, _newest(name)) for name in ("GRU", "LSTM", "RNN")]
    found.append(_named("ZipMap", _ZipMap, domain="ai.onnx.ml"))
    found.append(_named("CategoryMapper", _CategoryMapper, domain="ai.onnx.ml"))
    if opset < 11:  # it knows only the later name
        found.append(_named("Scatter", _newest("ScatterElements"), op_schema=defs.get_schema("ScatterElements")))
    if opset < 13:
        found += [_named(name, _OverTheRest, _newest(name)) for name in ("Hardmax", "LogSoftmax", "Softmax")]
    if 9 <= opset < 14:  # the evaluator's version always trains
        found.append(_named("BatchNormalization", _newest("BatchNormalization")))
    if opset < 19:  # it has none
        found.append(_named("DequantizeLinear", _newest("DequantizeLinear")))
    if find_spec("onnxruntime"):
        functions = {(function.domain, function.name) for function in model.functions}
        used = {(node.domain, node.op_type) for node in _nodes(model.graph) if not _is_standard(node)}
        found += [_named(name, _Foreign, domain=domain, libraries=libraries) for domain, name in used - functions]
    return found


def _is_standard(node: NodeProto) -> bool:
    """ONNX Runtime has a few operators of its own in the standard's domain, such as SimplifiedLayerNormalization."""
    return node.domain in _STANDARD_DOMAINS and (node.domain != "" or defs.has(node.op_type))


def _newest(name: str) -> Any:
    return load_op("", name)


def _named(name: str, *bases: type, domain: str = "", **fields: object) -> type[OpRun]:
    """The evaluator knows an operator by its class's name."""
    return type(name, bases, {"op_domain": domain, **fields})


def _nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


class _Mend(OpRun):
    """A mend around the evaluator's own class, which comes next among the bases."""

    def _stock(self, *inputs: Any, **attributes: Any) -> Any:
        return super()._run(*inputs, **attributes)  # type: ignore[safe-super, no-untyped-call]


class _WithLengths(_Mend):
    """A recurrent layer that honours `sequence_lens`, by running each row of the batch alone."""

    def _run(self, *inputs: Any, **attributes: Any) -> Any:
        operator = self.onnx_node.op_type
        activations = [name.lower() for name in attributes.get("activations") or ()]
        usual = _USUAL_ACTIVATIONS.get(operator)
        unusual = usual and activations not in ([], usual, usual * 2)
        if unusual or attributes.get("clip") is not None or attributes.get("input_forget"):
            raise NotImplementedError(f"it ignores the activations, clip and input_forget of {operator}")
        x, lengths = inputs[0], inputs[4] if len(inputs) > 4 else None
        # With `layout`, the batch comes first in every tensor. Otherwise it is the last axis but one.
        batch, time = (0, 1) if attributes.get("layout") else (-2, 0)
        if lengths is None or (lengths == x.shape[time]).all():
            return self._stock(*inputs, **attributes)
        rows = []
        for row, length in enumerate(lengths):
            own = [
                one.take([row], batch) if one is not None and n in (0, 5, 6) else one for n, one in enumerate(inputs)
            ]
            own[0], own[4] = own[0].take(range(max(length, 1)), time), None
            steps, *states = self._stock(*own, **attributes)
            padding = [(0, x.shape[time] - steps.shape[time]) if axis == time else (0, 0) for axis in range(4)]
            rows.append([one if length else np.zeros_like(one) for one in (np.pad(steps, padding), *states)])
        return tuple(np.concatenate(parts, batch) for parts in zip(*rows, strict=True))


class _OverTheRest(_Mend):
    """Before operator set 13, Softmax and its kin work on all axes from `axis` on, as one."""

    def _run(self, x: Any, **attributes: Any) -> Any:
        axis = next((one.i for one in self.onnx_node.attribute if one.name == "axis"), 1)
        self.axis = -1
        return (self._stock(x.reshape(*x.shape[:axis], int(np.prod(x.shape[axis:]))))[0].reshape(x.shape),)


class _ZipMap(OpRun):
    def _run(self, x: Any, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> Any:
        keys = classlabels_strings or np.asarray(classlabels_int64s).tolist()
        return ([dict(zip(keys, row, strict=True)) for row in np.atleast_2d(x).tolist()],)


class _CategoryMapper(OpRun):
    def _run(self, x: Any, **attributes: Any) -> Any:
        strings, numbers = attributes["cats_strings"], np.asarray(attributes["cats_int64s"]).tolist()
        if x.dtype.kind == "i":
            table, default, dtype = dict(zip(numbers, strings, strict=True)), attributes["default_string"], "O"
        else:
            table, default, dtype = dict(zip(strings, numbers, strict=True)), attributes["default_int64"], "int64"
        return (np.array([table.get(key, default) for key in x.ravel().tolist()], dtype).reshape(x.shape),)


class _Foreign(OpRun):
    """An operator from outside ONNX's standard. ONNX Runtime's kernel is its only definition, so that is run."""

    libraries: Sequence[str]

    def _run(self, *inputs: Any, **attributes: Any) -> Any:
        import onnxruntime

        node = self.onnx_node
        feed = {name: np.asarray(x) for name, x in zip(node.input, inputs, strict=True) if name}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        made = [name for name in node.output if name]
        graph = helper.make_graph([node], "one", declared, [helper.make_empty_tensor_value_info(name) for name in made])
        opsets = [helper.make_opsetid(*pair) for pair in self.run_params["opsets"].items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        options = onnxruntime.SessionOptions()
        for library in self.libraries:
            options.register_custom_ops_library(library)
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        outputs = dict(zip(made, session.run(made, feed), strict=True))
        return tuple(outputs.get(name, np.zeros(0)) for name in node.output)
