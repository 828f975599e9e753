"""`RUNTIME:DEVICE[,key=value...]`: parsing, and the canonical form."""

import re
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from importlib.metadata import entry_points

from normcheck import runtimes
from normcheck.errors import InputError, suggest
from normcheck.runtimes.base import Adapter, DeviceType

PRECISIONS = ("f32", "tf32", "f16", "bf16")
_COMMON_KEYS = ("precision", "threads", "optimize", "index", "pool", "env", "board")
_BOOLEANS = {"true": "true", "1": "true", "on": "true", "false": "false", "0": "false", "off": "false"}
_WORD = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Target:
    runtime: str
    device: str
    # Only the keys that differ from their defaults, with canonical values.
    keys: dict[str, str] = field(default_factory=dict)

    @classmethod
    @lru_cache(1024)
    def parse(cls, text: str) -> "Target":
        head, *pairs = (part.strip() for part in text.split(","))
        runtime, _, device = (part.strip() for part in head.lower().partition(":"))
        if address := _addresses().get(runtime):
            device = runtimes.load_adapter(address).aliases.get(device, device)
        bare = cls(runtime, device)
        if address is None or device not in bare.adapter.devices:
            raise InputError(f"unknown target {head!r}: {suggest(head, map(str, known_targets()))}")
        keys: dict[str, str] = {}
        try:
            for pair in filter(None, pairs):
                key, equals, value = (part.strip() for part in pair.partition("="))
                if not (equals and value):
                    raise InputError(f"write {pair!r} as key=value")
                if key.lower() in keys:
                    raise InputError(f"{key!r} is given twice")
                keys[key.lower()] = bare._canonical_value(key.lower(), value)
            if {"env", "board"} <= keys.keys():
                raise InputError("env names a Python on this machine. For another one on a board, name a second board")
        except InputError as error:
            raise InputError(f"target {text!r}: {error}") from None
        defaults = {"precision": bare.device_type.precision, "optimize": "true", "index": "0"}
        defaults |= {key: option.default for key, option in bare.adapter.options.items() if option.default}
        return cls(runtime, device, {key: value for key, value in keys.items() if value != defaults.get(key)})

    def _canonical_value(self, key: str, value: str) -> str:
        if key == "precision":
            if value.lower() not in PRECISIONS:
                raise InputError(f"unknown precision {value!r}: {suggest(value, PRECISIONS)}")
            return value.lower()
        if key == "optimize":
            if value.lower() not in _BOOLEANS:
                raise InputError(f"optimize is true or false, not {value!r}")
            if _BOOLEANS[value.lower()] == "false" and key not in self.adapter.switches:
                raise InputError(f"{self.runtime} has no switch for its optimiser; leave 'optimize' out")
            return _BOOLEANS[value.lower()]
        if key in ("threads", "index"):
            least = 1 if key == "threads" else 0
            if not re.fullmatch(r"[0-9]{1,4}", value) or int(value) < least:
                raise InputError(f"{key} is a whole number from {least} to 9999, not {value!r}")
            if key == "threads" and (key not in self.adapter.switches or self.device_type.kind == "npu"):
                raise InputError(f"{self} has no setting for its threads; leave 'threads' out")
            return str(int(value))
        if key == "pool":
            return check_word(key, value)
        if key in ("env", "board"):
            # It is part of a variable's name, where letter case and dashes do not survive.
            return check_word(key, value).lower().replace("-", "_").replace(".", "_")
        option = self.adapter.options.get(key)
        if option is None:
            raise InputError(f"unknown key {key!r}: {suggest(key, [*_COMMON_KEYS, *self.adapter.options])}")
        if option.check_file:
            if not value.isprintable() or len(value) > 255:
                raise InputError(f"{key} must be a file's name")
            return value
        if option.spelling:
            return option.spelling(self.device, value)
        if option.choices and value.lower() not in option.choices:
            raise InputError(f"unknown {key} {value!r}: {suggest(value, option.choices)}")
        return value.lower() if option.choices else check_word(key, value)

    def __str__(self) -> str:
        pairs = (f"{key}={value}" for key, value in sorted(self.keys.items()))
        return ",".join([f"{self.runtime}:{self.device}", *pairs])

    @property
    def address(self) -> str:
        return _addresses().get(self.runtime, "")

    @property
    def adapter(self) -> type[Adapter]:
        return runtimes.load_adapter(self.address)

    @property
    def device_type(self) -> DeviceType:
        return self.adapter.devices[self.device]

    @property
    def precision(self) -> str:
        return self.keys.get("precision", self.device_type.precision)

    @property
    def index(self) -> int:
        return int(self.keys.get("index", 0))

    @property
    def board(self) -> str | None:
        return self.keys.get("board")

    @property
    def has_own_python(self) -> bool:
        """Whether it runs in another Python than the caller's, and so perhaps on another processor."""
        return "env" in self.keys or "board" in self.keys

    @property
    def own_options(self) -> dict[str, str]:
        return {key: value for key, value in self.keys.items() if key in self.adapter.options}

    @property
    def probed_options(self) -> dict[str, str]:
        return {key: value for key, value in self.own_options.items() if self.adapter.options[key].probed}

    @property
    def files(self) -> dict[str, str]:
        """The keys that name a file."""
        return {key: value for key, value in self.own_options.items() if self.adapter.options[key].check_file}

    def as_probed(self) -> "Target":
        """Keep only what a probe finds out: the device, the board, the environment and the build's back end."""
        return self.without(*(self.keys.keys() - self.probed_options.keys() - {"env", "board"}))

    def having(self, **keys: str) -> "Target":
        return replace(self, keys=self.keys | keys)

    def without(self, *keys: str) -> "Target":
        return replace(self, keys={key: value for key, value in self.keys.items() if key not in keys})

    def at_index(self, index: int) -> "Target":
        bare = self.without("index")
        return bare.having(index=str(index)) if index else bare

    @property
    def kernels(self) -> str:
        """A text that is equal for targets which run the same kernels, so that their agreement would prove nothing."""
        return str(self.without("pool", "threads"))


def coarsest(*precisions: str) -> str:
    return max(precisions, key=PRECISIONS.index)


def check_word(what: str, value: str) -> str:
    if not _WORD.fullmatch(value):
        raise InputError(f"{what} {value!r} must be up to 64 letters, digits, dots, dashes or underscores")
    return value


@cache
def _addresses() -> dict[str, str]:
    """Each runtime's name, and its adapter as `module:Class`. No other package can replace a built-in one."""
    added = {point.name.lower(): point.value for point in entry_points(group="normcheck.runtimes")}
    return runtimes.BUILT_IN | added | runtimes.BUILT_IN | runtimes.IN_PROCESS


def known_targets() -> list[Target]:
    return [
        Target(runtime, device)
        for runtime, address in _addresses().items()
        if runtime not in runtimes.IN_PROCESS
        for device in runtimes.load_adapter(address).devices
    ]
