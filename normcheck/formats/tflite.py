"""TensorFlow Lite files, and Samsung ONE's Circle files, whose schema extends theirs."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from normcheck.formats.base import Format, InputRole, ModelInfo
from normcheck.formats.narrowing import Narrowing, NarrowingFlow
from normcheck.runtimes.layers import Layer
from normcheck.runtimes.tflite_file import GATHER, Graph, read_graph
from normcheck.signature import Signature

_DEQUANTIZE, _EMBEDDING_LOOKUP = 6, 7
# The operators that work on NHWC pictures, and which of their inputs is the picture.
_PICTURE_INPUT = {
    1: 0,  # AVERAGE_POOL_2D
    3: 0,  # CONV_2D
    4: 0,  # DEPTHWISE_CONV_2D
    5: 0,  # DEPTH_TO_SPACE
    12: 0,  # L2_POOL_2D
    17: 0,  # MAX_POOL_2D
    23: 0,  # RESIZE_BILINEAR
    26: 0,  # SPACE_TO_DEPTH
    67: 2,  # TRANSPOSE_CONV
    97: 0,  # RESIZE_NEAREST_NEIGHBOR
}
# Arithmetic, activations, casts, quantisation, padding and concatenation leave each axis in its place.
_KEEP_AXES = {0, 2, 6, 14, 18, 19, 20, 21, 25, 28, 34, 41, 42, 53, 54, 55, 57, 60, 98, 100, 114, 117}
# By their codes. Those of StableHLO follow, and Circle's own are below 0.
_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC
    LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH
    SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE
    TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK
    LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL
    FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL
    REVERSE_V2 ADD_N GATHER_ND COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND
    HARD_SWISH IF WHILE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS
    HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE
    ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU
    DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT
""".split()  # noqa: SIM905


def read(format_name: str, path: Path, config: Path | None) -> ModelInfo:
    graph = read_graph(path, format_name)
    pictures, layout = _pictures(graph), "NCHW" if graph.channels_first else "NHWC"
    tensors = [replace(info, layout=layout) if place in pictures else info for place, info in enumerate(graph.tensors)]
    used = {place for operator in graph.operators for place in operator.inputs} | set(graph.outputs)
    made = [tensors[place] for operator in graph.operators for place in operator.outputs if place >= 0]
    return ModelInfo(
        Signature(tuple(tensors[i] for i in graph.inputs), tuple(tensors[i] for i in graph.outputs)),
        inner={info.name: info for info in made},
        unused_inputs=frozenset(tensors[place].name for place in graph.inputs if place not in used),
        roles=_lookups(graph),
        narrowing=_narrowing(graph),
        steps=_steps(graph),
        quantised={
            tensors[place].name: (graph.scales[place], graph.zero_points.get(place, 0))
            for place in (*graph.inputs, *graph.outputs)
            if place in graph.scales and "int" in (tensors[place].dtype or "")
        },
    )


def layers(format_name: str, path: Path) -> list[Layer]:
    """An operator has no name of its own, so it goes by its first output."""
    graph, found = read_graph(path, format_name), []
    for operator in graph.operators:
        reads, makes = (graph.names([n for n in side if n >= 0]) for side in (operator.inputs, operator.outputs))
        kind = _OPERATORS[operator.code] if 0 <= operator.code < len(_OPERATORS) else f"operator {operator.code}"
        found += [Layer(name, kind, tuple(reads), tuple(makes)) for name in makes[:1]]
    return found


def _pictures(graph: Graph) -> set[int]:
    """The places of the tensors that are pictures, as the operators show it.

    Four axes prove nothing: a model from PyTorch takes NCHW and transposes it.
    """
    four_axes = {place for place, info in enumerate(graph.tensors) if len(info.shape or ()) == 4}
    waiting: list[int] = []
    alike: dict[int, set[int]] = {}
    for operator in graph.operators:
        if operator.code in _PICTURE_INPUT:
            waiting += [operator.inputs[_PICTURE_INPUT[operator.code]], *operator.outputs]
        elif operator.code in _KEEP_AXES:
            group = four_axes.intersection((*operator.inputs, *operator.outputs))
            for place in group:
                alike.setdefault(place, set()).update(group)
    found = set()
    while waiting:
        found.add(place := waiting.pop())
        waiting += alike.pop(place, ())
    return found & four_axes


def _narrowing(graph: Graph) -> dict[str, Narrowing]:
    flow = NarrowingFlow()
    computed = {*graph.inputs, *(place for operator in graph.operators for place in operator.outputs)}
    for place, info in enumerate(graph.tensors):
        if place not in computed:
            flow.weight(info.name, info.dtype)
    for operator in graph.operators:
        read = graph.names([place for place in operator.inputs if place >= 0])
        for info in (graph.tensors[place] for place in operator.outputs if place >= 0):
            flow.node(read, [info.name], info.dtype)
    return flow.found


def _steps(graph: Graph) -> dict[str, float]:
    scales = {place: scale for place, scale in graph.scales.items() if "int" in (graph.tensors[place].dtype or "")}
    computed, steps = set(graph.inputs), dict[int, float]()
    for operator in graph.operators:
        # Weights that are only stored quantised are the same numbers on every runtime.
        if computed.isdisjoint(operator.inputs):
            continue
        computed.update(made := [place for place in operator.outputs if place >= 0])
        if operator.code == _DEQUANTIZE:
            steps |= dict.fromkeys(made if operator.inputs[0] in steps else (), scales.get(operator.inputs[0], 0))
        elif any(place in scales or place in steps for place in (*operator.inputs, *made)):
            steps |= {place: float(place in scales) for place in made}
    return {graph.tensors[place].name: step for place, step in steps.items()}


def _lookups(graph: Graph) -> dict[str, InputRole]:
    sizes: dict[str, int] = {}
    for operator in graph.operators:
        if operator.code in (GATHER, _EMBEDDING_LOOKUP):
            table, ids = (graph.tensors[place] for place in operator.inputs[:: 1 if operator.code == GATHER else -1])
            if table.shape and isinstance(size := table.shape[operator.axis], int):
                sizes[ids.name] = min(size, sizes.get(ids.name, size))
    return {name: InputRole(table_size=size) for name, size in sizes.items()}


FORMAT = Format(
    "tflite",
    "TFLite",
    (".tflite", ".lite"),
    partial(read, "tflite"),
    ("litert:cpu,optimize=false", "openvino:cpu"),
    layers=partial(layers, "tflite"),
)
CIRCLE_FORMAT = Format(
    "circle", "Circle", (".circle",), partial(read, "circle"), ("one:cpu",), layers=partial(layers, "circle")
)
