"""The JSON inside a `.pt2` archive. The parent and the child both read it here, so that they name tensors alike.

Nothing here imports torch or unpickles.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias
from zipfile import ZipFile

from normcheck.errors import InputError
from normcheck.runtimes.torch.formulas import Range, from_sympy, symbols_in
from normcheck.signature import Dimension, TensorInfo

Json: TypeAlias = dict[str, Any]
PROGRAM = "models/model.json"
HOW_TO_SAVE = 'torch.export.save(torch.export.export(model.eval(), example_inputs), "model.pt2")'
# The major version of the JSON's schema. Torch itself reads no other than its own.
_SCHEMA = 8
_MOST_JSON_BYTES = 2**27
# Numpy's names for the members of the schema's ScalarType.
DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    9: "complex32", 10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16",
    29: "float8_e4m3fn", 30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu",
    34: "uint32", 35: "uint64",
}  # fmt: skip
# The kinds of argument that are one number, with the type of the tensor that stands for it.
NUMBERS = {
    "as_int": "int64", "as_sym_int": "int64", "as_float": "float32", "as_sym_float": "float32",
    "as_bool": "bool", "as_sym_bool": "bool",
}  # fmt: skip


class Output(NamedTuple):
    """One of the values that the user's module returns."""

    name: str
    # Its place among all that the graph returns, which includes changed buffers and inputs.
    place: int
    argument: Json
    # Whether the user chose the name, as the key of a dict or the field of a class. The exporter invents the others.
    is_named: bool


def members(archive: ZipFile) -> dict[str, str]:
    """Each file's full name, by its name below the archive's one folder."""
    return {name.partition("/")[2] or name: name for name in archive.namelist()}


def read_json(archive: ZipFile, name: str) -> Json:
    if archive.getinfo(name).file_size > _MOST_JSON_BYTES:
        raise InputError(f"its {name} is larger than {_MOST_JSON_BYTES >> 20} MiB.")
    found: Json = json.loads(archive.read(name))
    return found


def read_program(archive: ZipFile) -> Json:
    """The archive's exported program. An archive of PyTorch's that has no readable one raises `InputError`."""
    files = members(archive)
    if PROGRAM not in files:
        if any(name.startswith("data/aotinductor/") for name in files):
            raise InputError(
                f"it holds only code that AOTInductor compiled, and no program. Save one with: {HOW_TO_SAVE}"
            )
        if "serialized_exported_program.json" in files:
            raise InputError("torch 2.7 or older saved it, in a form that is out of use. Export it with a newer torch.")
        if "archive_format" in files:
            raise InputError(f"it holds no program named 'model'. Save one with: {HOW_TO_SAVE}")
    program = read_json(archive, files[PROGRAM])
    if (major := program["schema_version"]["major"]) != _SCHEMA:
        raise InputError(
            f"torch {program.get('torch_version')} saved it in version {major} of the format, and normcheck reads "
            f"version {_SCHEMA}. Export it with torch 2.13."
        )
    return program


def value_name(argument: Json) -> str | None:
    """The name of the graph's value that an argument refers to. A constant has none."""
    ((kind, content),) = argument.items()
    if kind == "as_tensor":
        return str(content["name"])
    return content.get("as_name") if kind in NUMBERS and isinstance(content, dict) else None


def user_inputs(program: Json) -> dict[str, Json]:
    """The arguments that a caller gives, flattened. Those that the export made constant are not among them."""
    specs = program["graph_module"]["signature"]["input_specs"]
    arguments = (spec["user_input"]["arg"] for spec in specs if "user_input" in spec)
    return {name: argument for argument in arguments if (name := value_name(argument))}


def user_outputs(program: Json) -> list[Output]:
    """The tensors and numbers that the module returns, flattened. As in PyTorch's ONNX exporters, None is left out."""
    module = program["graph_module"]
    specs = enumerate(module["signature"]["output_specs"])
    returned = [(place, spec["user_output"]["arg"]) for place, spec in specs if "user_output" in spec]
    tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
    paths = _paths(tree, module.get("treespec_namedtuple_fields", {}))
    keys = [path[-1] if path and isinstance(path[-1], str) else "" for path in paths]
    counts = Counter(keys)
    taken, outputs = {*user_inputs(program), *keys}, []
    for number, ((place, argument), key) in enumerate(zip(returned, keys, strict=True)):
        if not argument.keys() & {"as_tensor", *NUMBERS}:
            continue
        is_named = bool(key) and counts[key] == 1
        name = key if is_named else value_name(argument) or f"output_{number}"
        while not is_named and name in taken:
            name += f"_{number}"
        taken.add(name)
        outputs.append(Output(name, place, argument, is_named))
    return outputs


def describe(name: str, argument: Json, graph: Json) -> TensorInfo:
    """An argument's type and shape. A free size is a symbol such as `s0`, or a formula of some."""
    if "as_tensor" not in argument:
        return TensorInfo(name, NUMBERS[next(iter(argument))], ())
    meta = graph["tensor_values"][argument["as_tensor"]["name"]]
    return TensorInfo(name, DTYPES.get(meta["dtype"], "unknown"), tuple(map(dimension, meta["sizes"])))


def dimension(size: Json) -> Dimension:
    if "as_int" in size:
        return int(size["as_int"])
    formula = from_sympy(size["as_expr"]["expr_str"])
    return int(formula) if formula and formula.isdecimal() else formula


def size_ranges(program: Json) -> dict[str, Range]:
    """The range of each symbol. The file also lists those of formulas, which follow from them."""
    return {
        name: (max(int(limits["min_val"] or 0), 0), None if limits["max_val"] is None else int(limits["max_val"]))
        for name, limits in program["range_constraints"].items()
        if symbols_in(name) == [name]
    }


def input_paths(program: Json) -> dict[str, str]:
    """Each input's name, by the Python that reaches it from the arguments, such as `L['batch']['mask']`."""
    module = program["graph_module"]
    call, namedtuples = module["module_call_graph"][0]["signature"], module.get("treespec_namedtuple_fields", {})
    positional, named = json.loads(call["in_spec"])[1]["children_spec"]
    trees = [*positional["children_spec"], *named["children_spec"]]
    specs = module["signature"]["input_specs"]
    leaves = (spec for spec in specs if spec.keys() & {"user_input", "constant_input"})
    paths = {}
    for argument, tree in zip(call.get("forward_arg_names") or (), trees, strict=False):
        for steps, spec in zip(_paths(tree, namedtuples), leaves, strict=False):
            if "user_input" in spec and (name := value_name(spec["user_input"]["arg"])):
                for field in ("[{!r}]", ".{}"):
                    rest = (field.format(step) if isinstance(step, str) else f"[{step}]" for step in steps)
                    paths[f"L[{argument!r}]{''.join(rest)}"] = name
    return paths


def _paths(tree: Json, namedtuples: Json) -> Iterator[tuple[str | int, ...]]:
    """For each leaf of a nested value, the keys, fields and places that lead to it."""
    if tree["type"] is None:
        yield ()
        return
    children, context = tree["children_spec"], tree["context"]
    if tree["type"] == "collections.namedtuple":
        names = namedtuples.get(context, {}).get("field_names")
    else:
        names = json.loads(context) if isinstance(context, str) and context.startswith("[") else context
    # A dataclass lists the fields that have a value, and then those that are None.
    if isinstance(names, list) and names and isinstance(names[0], list):
        names = names[0]
    if not (isinstance(names, list) and len(names) == len(children)):
        names = range(len(children))
    for place, (child, name) in enumerate(zip(children, names, strict=True)):
        for path in _paths(child, namedtuples):
            yield name if isinstance(name, str | int) else place, *path
