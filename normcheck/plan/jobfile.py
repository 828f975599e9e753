"""A job file: a matrix of models and targets with their rules. Its keys are the flags of `normcheck run`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from pydantic import ValidationError

from normcheck.errors import InputError, explain, suggest
from normcheck.plan.flags import ChooseTargets, JobFlags
from normcheck.plan.request import JobRequest
from normcheck.schema.spec import TYPED_FLAGS
from normcheck.schema.targets import Target

# A repeatable flag may also go by its field's name, where that is its plural.
_PLURALS = {f"{key}s": key for key, flag in TYPED_FLAGS.items() if flag.place == (f"{key}s",)}
Values = dict[str, Any]


def read_job_file(
    path: Path, overrides: Values, only: Sequence[str] = (), choose_targets: ChooseTargets | None = None
) -> list[JobRequest]:
    """Make a job for each model and distinct set of values. `overrides` come from the command line, and win."""
    try:
        # Composed, not loaded: every value stays text, so that 0:255, no and 0123 mean what they say.
        root = yaml.compose(path.read_text(encoding="utf-8-sig"), yaml.BaseLoader)
        entries = list(_entries(root, overrides.get("target")))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise InputError(f"{path} refers to itself, or is nested too deeply.") from None
    except (yaml.YAMLError, InputError) as error:
        raise InputError(f"{path}, {' '.join(str(error).split())}") from None
    names = [values.get("name") or PurePosixPath(values["model"]).name for _, values in entries]
    for name in set(only) - set(names):
        raise InputError(f"--only: {path} has no model {name!r}: {suggest(name, dict.fromkeys(names))}")
    jobs, overrides = [], {key: value for key, value in overrides.items() if key != "target"}
    for (line, values), name in zip(entries, names, strict=True):
        try:
            if not only or name in only:
                jobs.append(JobFlags.model_validate(_merge(values, overrides)).request(path.parent, choose_targets))
        except (ValidationError, InputError) as error:
            reason = explain(error.errors()) if isinstance(error, ValidationError) else error
            raise InputError(f"{path}, line {line}: {reason}") from None
    return jobs


def _entries(root: yaml.Node | None, chosen: list[str] | None) -> Iterator[tuple[int, Values]]:
    """Give each job's line and values. `chosen` targets replace the file's, and keep the keys that it has for them."""
    if root is None:
        raise InputError("line 1: it is empty; list the models under 'models'.")
    top = _mapping(root, "models")
    listed = top.pop("models", None)
    if listed and "model" in top:
        raise _at(top["model"], "'model' stands beside 'models', where it would never run. Move it into the list.")
    for model in _items(listed) or [root]:
        own = {} if model is root else _mapping(model) if isinstance(model, yaml.MappingNode) else {"model": model}
        targets = own.pop("target", None) or top.get("target")
        values = _merge(_values({key: node for key, node in top.items() if key != "target"}), _values(own))
        if not values.get("model"):
            raise _at(model, "no model is named; list the models under 'models', each with 'model: FILE'.")
        plain = [_text(target) for target in _items(targets) if not isinstance(target, yaml.MappingNode)]
        special = [
            (node.start_mark.line + 1, _merge(values, _values(_mapping(node))))
            for node in _items(targets)
            if isinstance(node, yaml.MappingNode)
        ]
        if chosen:
            wanted = _canonical(chosen)
            special = [
                (line, v | {"target": [t for t in _canonical(v.get("target", ())) if t in wanted]})
                for line, v in special
            ]
            special = [(line, own_values) for line, own_values in special if own_values["target"]]
            plain = [t for t in wanted if not any(t in own_values["target"] for _, own_values in special)]
        if plain or not special:
            yield model.start_mark.line + 1, values | {"target": plain}
        yield from special


def _canonical(targets: Sequence[str]) -> list[str]:
    return [str(Target.parse(target)) for target in targets]


def _mapping(node: yaml.Node, *more_keys: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _at(node, "expected keys with values, such as 'models:'.")
    known = [*more_keys, *TYPED_FLAGS]
    merged: dict[str, yaml.Node] = {}
    own: dict[str, yaml.Node] = {}
    for key_node, value in node.value:
        typed = _text(key_node)
        key = typed.lower().removeprefix("--").replace("-", "_")
        key = _PLURALS.get(key, key)
        if typed == "<<":
            for source in _items(value):
                merged = _mapping(source) | merged
        elif key not in known:
            raise _at(key_node, f"unknown key {typed!r}: {suggest(typed, known)}")
        elif key in own:
            raise _at(key_node, f"the key {typed!r} is given twice.")
        else:
            own[key] = value
    return merged | own


def _values(nodes: Mapping[str, yaml.Node]) -> Values:
    """Turn each key's node into what would be typed after its flag."""
    values: Values = {}
    for key, node in nodes.items():
        codec = TYPED_FLAGS[key].codec
        if not TYPED_FLAGS[key].many:
            values[key] = _text(node) or (codec.empty if isinstance(node, yaml.SequenceNode) else "")
        elif isinstance(node, yaml.MappingNode):
            values[key] = [f"{_text(name)}={_text(value, codec.separator)}" for name, value in node.value]
        elif codec.separator != "," and len(_items(node)) == 2 and codec.separator not in _text(node):
            # The two halves of one value, such as a range's ends.
            values[key] = [_text(node, codec.separator)]
        else:
            values[key] = [_text(item) for item in _items(node)]
    return values


def _merge(outer: Values, inner: Values) -> Values:
    """Let the inner level override the outer: name by name where a flag's items have names, and else whole."""
    merged = outer | inner
    for key in outer.keys() & inner.keys():
        if name_of := TYPED_FLAGS[key].codec.item_name:
            overridden = set(map(name_of, inner[key]))
            # An item with no name is for all tensors, so it overrides those with one too.
            kept = [] if "" in overridden else [item for item in outer[key] if name_of(item) not in overridden]
            merged[key] = kept + inner[key]
    return merged


def _items(node: yaml.Node | None) -> list[yaml.Node]:
    return [] if node is None else node.value if isinstance(node, yaml.SequenceNode) else [node]


def _text(node: yaml.Node, separator: str = ",") -> str:
    """Give a node's value as text. A list of them, as for a shape or a mean, is joined."""
    parts = _items(node)
    if not all(isinstance(part, yaml.ScalarNode) for part in parts):
        raise _at(node, "expected a value, or a list of values.")
    return separator.join(part.value.strip() for part in parts)


def _at(node: yaml.Node, problem: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {problem}")
