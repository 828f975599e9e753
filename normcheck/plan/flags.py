"""A job's options as people type them. The command line's flags and the API's form fields are both these."""

import math
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from normcheck.errors import InputError, explain, suggest
from normcheck.plan.request import JobRequest, make_request
from normcheck.schema.spec import CHECKS, SHA256, Limits, Options
from normcheck.signature import COMPARABLE, TensorInfo

_PER_OUTPUT = "[OUTPUT=]LIMIT"
_DECLARATION = "NAME=float32[1,8]"


def flag(default: Any, metavar: str, group: str, description: str) -> Any:
    return Field(default=default, description=description, json_schema_extra={"x-form": metavar, "x-group": group})


class Flags(BaseModel):
    # A command needs only the subclass.
    model_config = ConfigDict(extra="forbid", defer_build=True)

    target: list[str] = flag([], "RUNTIME:DEVICE", "Job", "Where to run, such as openvino:cpu. Repeat for more.")
    reference: str | None = flag(None, "RUNTIME:DEVICE", "Job", "The target that gives the expected outputs.")
    output: list[str] = flag([], "NAME", "Job", "Compare only this tensor, which may be an inner one.")
    checks: str | None = flag(None, "LIST", "Job", f"Some of {', '.join(CHECKS)}; or none.")
    sha256: str | None = flag(None, "HEX", "Job", "The SHA-256 that the model must have.")
    no_fallback: bool = flag(False, "", "Job", "Fail if any node runs on another device.")
    no_diagnose: bool = flag(False, "", "Job", "Do not look for the node at fault.")
    diagnose_time: float | None = flag(None, "SECONDS", "Job", "Budget for each diagnosis. Default: 60.")

    time: float | None = flag(None, "SECONDS", "Latency", "Budget per target; 0 checks accuracy only. Default: 1.")
    profile: bool = flag(False, "", "Latency", "Also time each node, with the runtime's own profiler.")
    sweep: list[str] = flag([], "NAME=1,2,4", "Latency", "Also check and time these sizes of a dimension, or shapes.")
    base_target: str | None = flag(None, "RUNTIME:DEVICE", "Latency", "Compare latency with the base on this target.")
    baseline: str | None = flag(None, "BRANCH|COMMIT|JOB", "Latency", "On the service: compare with that job's model.")
    margin: str | None = flag(None, "SHARE", "Latency", "How much slower than the base is allowed. Default: 0.05.")
    compare_time: float | None = flag(None, "SECONDS", "Latency", "Budget for each comparison. Default: 45.")

    shape: list[str] = flag([], "NAME=1x3x224x224", "Generated inputs", "An input's shape, or a dimension's size.")
    range: list[str] = flag([], "[NAME=]LOW:HIGH", "Generated inputs", "The values of one input, or of all floats.")
    seed: int | None = flag(None, "N", "Generated inputs", "Default: 0.")

    zero_missing: bool = flag(False, "", "Given tensors", "Fill the inputs that are not given with zeros.")
    layout: list[str] = flag([], "[NAME=]NHWC|NCHW", "Given tensors", "How the files hold four-dimensional tensors.")
    image_size: str | None = flag(None, "WxH", "Given tensors", "Resize pictures to this. Default: the model's size.")
    image_mean: str | None = flag(None, "A[,B,C]", "Given tensors", "Subtracted from pixels, which run from 0 to 255.")
    image_scale: str | None = flag(None, "A[,B,C]", "Given tensors", "Multiplies them after that. 1/255 is allowed.")
    image_order: str | None = flag(None, "rgb|bgr", "Given tensors", "The model's order of channels. Default: rgb.")

    declare_input: list[str] = flag([], _DECLARATION, "Signature", "An input that the model must have. Name all.")
    declare_output: list[str] = flag([], _DECLARATION, "Signature", "An output that the model must have. Name all.")

    l1: list[str] = flag([], _PER_OUTPUT, "Rule", "Limit on the mean absolute error.")
    linf: list[str] = flag([], _PER_OUTPUT, "Rule", "Limit on the largest absolute error.")
    rel_max: list[str] = flag([], _PER_OUTPUT, "Rule", "Limit on the largest error over the largest expected value.")
    rtol: list[str] = flag([], _PER_OUTPUT, "Rule", "Each error must be within atol + rtol * |expected|.")
    atol: list[str] = flag([], _PER_OUTPUT, "Rule", "See rtol. The one left out is 0.")
    cosine: list[str] = flag([], "[OUTPUT=]LEAST", "Rule", "The least cosine with the expected output.")
    top_k: list[str] = flag([], "[OUTPUT=]K", "Rule", "Each row's K largest elements must be the expected ones.")
    agreement: list[str] = flag([], "[OUTPUT=]SHARE", "Rule", "The share of those that must be. Default: 1.")

    timeout: float | None = flag(None, "SECONDS", "Limits", "For each runtime, beside timing. Default: 600.")
    memory: int | None = flag(None, "MIB", "Limits", "For each runtime. Default: 80% of the machine's.")
    queue_timeout: float | None = flag(None, "SECONDS", "Limits", "How long a run waits while no worker can take it.")
    priority: int | None = flag(None, "N", "Limits", "From -100 to 100. On the service, higher runs start first.")

    name: str | None = flag(None, "NAME", "Labels", "The model's name. Default: its file name.")
    branch: str | None = flag(None, "NAME", "Labels", "The branch that the model comes from.")
    commit: str | None = flag(None, "HASH", "Labels", "The commit that the model comes from.")
    label: list[str] = flag([], "KEY=VALUE", "Labels", "A free label. Repeat for more.")

    def targets(self) -> list[str]:
        if not self.target:
            raise InputError("no target is given. Add --target openvino:cpu, or one that `normcheck devices` lists.")
        return self.target

    def model_sha256(self) -> str | None:
        if self.sha256 is not None and not re.fullmatch(SHA256, self.sha256.lower()):
            raise InputError(f"--sha256 takes 64 hexadecimal digits, not {self.sha256!r}.")
        return self.sha256 and self.sha256.lower()

    def options(self) -> Options:
        values = {
            "reference": self.reference,
            "rule": self._rule(),
            "outputs": self.output,
            "checks": None if self.checks is None else _checks(self.checks),
            "shapes": {name: _shape(text) for name, text in _named("shape", self.shape, None)},
            "ranges": {name: _range(text) for name, text in _named("range", self.range, "*")},
            "zero_missing": self.zero_missing,
            "layouts": {name: text.upper() for name, text in _named("layout", self.layout, "*")},
            "image": self._image(),
            "declared": {
                "inputs": [_declaration(*pair) for pair in _named("declare-input", self.declare_input, None)],
                "outputs": [_declaration(*pair) for pair in _named("declare-output", self.declare_output, None)],
            },
            "seed": self.seed,
            "time": self.time,
            "profile": self.profile,
            "sweep": _sweep(self.sweep),
            "margin": _share("margin", self.margin) if self.margin else None,
            "compare_time": self.compare_time,
            "priority": self.priority,
            "timeout": self.timeout,
            "memory_mb": self.memory,
            "queue_timeout": self.queue_timeout,
            "allow_fallback": not self.no_fallback,
            "diagnose": not self.no_diagnose,
            "diagnose_time": self.diagnose_time,
            # CI variables that are not set arrive empty.
            "baseline": self.baseline or None,
            "name": self.name or None,
            "branch": self.branch or None,
            "commit": self.commit or None,
            "labels": dict(map(split_label, self.label)),
        }
        try:
            return Options.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            raise InputError(explain(error.errors())) from None

    def _image(self) -> dict[str, Any]:
        size = _shape(self.image_size, "image-size") if self.image_size else []
        values = {
            "size": size * 2 if len(size) == 1 else size,
            "mean": _numbers("image-mean", self.image_mean),
            "scale": _numbers("image-scale", self.image_scale),
            "order": (self.image_order or "").lower(),
        }
        return {key: value for key, value in values.items() if value}

    def _rule(self) -> dict[str, Any]:
        by_output: dict[str, dict[str, float]] = {}
        for limit in Limits.model_fields:
            spelt = limit.replace("_", "-")
            for output, text in _named(spelt, getattr(self, limit), ""):
                by_output.setdefault(output, {})[limit] = _number(spelt, text)
        return {**by_output.pop("", {}), "outputs": by_output}


class JobFlags(Flags):
    """With the flags that name files on this machine, as on the command line and in a job file."""

    model: str | None = flag(None, "MODEL", "", "A file, a test folder, an nnpackage, a URL or hf://owner/repo/path.")
    config: str | None = flag(None, "FILE", "Files", "The second file of a two-file model.")
    reference_model: str | None = flag(None, "MODEL", "Files", "The original that the reference runs instead.")
    base_model: str | None = flag(None, "MODEL", "Files", "Compare latency with this model, as `compare` does.")
    base_config: str | None = flag(None, "FILE", "Files", "The base's second file.")
    inputs: list[str] = flag([], "[NAME=]PATH", "Files", "Tensor files or a test folder. Default: generated.")
    expected: list[str] = flag([], "[NAME=]PATH", "Files", "Their right outputs. Default: the reference's.")
    custom_op: list[str] = flag([], "NAME[=FILE]", "Files", "A library of operators, or one that workers have.")

    def request(self, folder: Path = Path()) -> JobRequest:
        if not self.model:
            raise InputError("no model is given. Name its file, or a job file with -f.")
        libraries = (text.partition("=") for text in self.custom_op)
        return make_request(
            self.model,
            self.targets(),
            self.options(),
            config=self.config,
            inputs=self.inputs,
            expected=self.expected,
            custom_ops={name: file or None for name, _, file in libraries},
            reference_model=self.reference_model,
            base_model=self.base_model,
            base_config=self.base_config,
            base_target=self.base_target,
            sha256=self.model_sha256(),
            folder=folder,
        )


def split_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise InputError(f"write the label {text!r} as KEY=VALUE.")
    return key, value


def _named(name: str, texts: list[str], default: str | None) -> Iterator[tuple[str, str]]:
    """Split at the last `=`, since a tensor's name may hold one."""
    seen: dict[str, str] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.rpartition("="))
        if not key and default is None:
            raise InputError(f"--{name} {text} needs a name: write --{name} NAME={value}.")
        key = key or default or ""
        if seen.setdefault(key, value) != value:
            raise InputError(f"--{name} is given twice, as {seen[key]} and {value}. Keep one.")
        yield key, value


def _number(name: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"--{name} takes numbers such as 0.001 or 1e-3, not {text!r}.") from None


def _share(name: str, text: str) -> float:
    text = text.strip()
    share = _number(name, text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if share > 1 and not text.endswith("%"):
        raise InputError(f"--{name} {text} would allow {share:.0%}. Write {share / 100:g} or {text}%; or {share:.0%}.")
    return share


def _sweep(texts: list[str]) -> list[dict[str, list[int]]]:
    """Every combination of the named values."""
    axes = {
        name: [_shape(value, "sweep") for value in dict.fromkeys(re.split(r"[,;\s]+", text.strip(",; ")))]
        for name, text in _named("sweep", texts, None)
    }
    if (count := math.prod(map(len, axes.values()))) > 64:
        raise InputError(f"--sweep gives {count} combinations, and 64 is the most.")
    return [dict(zip(axes, point, strict=True)) for point in product(*axes.values())] if axes else []


def _numbers(name: str, text: str | None) -> list[float]:
    fractions = (word.partition("/") for word in (text or "").strip("[]()").replace(",", " ").split())
    return [
        _number(name, above) / ((_number(name, below) or math.nan) if below else 1) for above, _, below in fractions
    ]


def _declaration(name: str, text: str) -> TensorInfo:
    """`float32[batch,3,224,?]:NCHW`, as `inspect` shows it. Each of the three parts may be left out."""
    match = re.fullmatch(r"(\w*)\s*(?:\[([\w\s,?.]*)\])?(?:\s*:\s*([A-Za-z]+))?", text, re.ASCII)
    if not match:
        raise InputError(f"write the declaration of {name!r} like float32[1,3,224,224]:NCHW, not {text!r}.")
    dtype, sizes, layout = match[1].lower(), match[2], match[3]
    if dtype and dtype not in COMPARABLE:
        raise InputError(f"unknown type {dtype!r} for {name!r}: {suggest(dtype, sorted(COMPARABLE))}")
    shape = None
    if sizes not in (None, "..."):
        words = re.split(r"[\s,]+|(?<=\d)x(?=\d)", sizes.strip())
        shape = tuple(
            int(word) if word.isdecimal() and len(word) < 19 else None if word == "?" else word
            for word in words
            if word
        )
    return TensorInfo(name, dtype or None, shape, layout and layout.upper())


def _shape(text: str, name: str = "shape") -> list[int]:
    sizes = [size.strip() for size in re.split("[xX,\N{MULTIPLICATION SIGN}]", text.strip("[]()"))] if text else []
    if not all(re.fullmatch("0*[1-9][0-9]{0,8}", size) for size in sizes):
        raise InputError(f"--{name} takes sizes above 0, such as 224x224, not {text!r}.")
    return [int(size) for size in sizes]


def _range(text: str) -> tuple[float, float]:
    low, colon, high = text.partition(":")
    if not colon:
        raise InputError(f"--range takes LOW:HIGH, such as 0:255, not {text!r}.")
    return _number("range", low), _number("range", high)


def _checks(text: str) -> list[str]:
    names = text.lower().replace("-", "_").replace(",", " ").split()
    if names in (["none"], ["all"]):
        return [] if names == ["none"] else list(CHECKS)
    for name in names or [""]:
        if name not in CHECKS:
            raise InputError(f"--checks: unknown check {name!r}: {suggest(name, CHECKS)}; or 'none' alone.")
    return names
