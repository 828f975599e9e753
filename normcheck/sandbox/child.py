"""The child's side: one JSON request a line on standard input, one reply a line on what was standard output."""

import ctypes
import json
import os
import platform
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn

from normcheck.errors import InputError
from normcheck.runtimes import load_adapter
from normcheck.runtimes.base import Adapter, Setup, UnavailableError
from normcheck.runtimes.decoder import Part
from normcheck.runtimes.values import as_array, with_structure
from normcheck.runtimes.wiring import Wiring
from normcheck.sandbox import machine
from normcheck.sandbox.fork_server import serve
from normcheck.sandbox.generating import Generating
from normcheck.sandbox.sampling import block, sample
from normcheck.sandbox.wire import Packed, ScratchError, framed, pack, pack_many, unpack, unpack_many
from normcheck.signature import Tensors
from normcheck.startup import importing

_PR_SET_PDEATHSIG = 1


class Handler:
    """The child's answers. Each public method is one kind of request."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._inputs: Tensors = {}
        self._parts: list[Adapter] = []
        self._generating = Generating(scratch)

    def start(self, address: str, describe: bool = False) -> dict[str, Any]:
        if hasattr(self, "_adapter"):  # a kept child's last session ended early
            with suppress(Exception):
                self.close()
        self._type = load_adapter(address)
        described = {"machine": machine.describe()} if describe else {}
        try:
            return {"version": self._type.version(), "python": platform.python_version(), **described}
        except (ImportError, OSError) as error:
            raise UnavailableError(f"the runtime does not import: {error}") from None

    def installed(self, modules: list[str]) -> dict[str, Any]:
        return {"found": [name for name in modules if find_spec(name)]}

    def probe(self, device: str, index: int | None = None) -> dict[str, Any]:
        """List the devices. A run holds only the one at its `index`, so no other is tried. Otherwise one must work."""
        found, refusals = self._type.probe(device), []
        for tried in dict.fromkeys(hardware.index for hardware in found if index in (None, hardware.index)):
            try:
                self._type.try_out(device, tried)
                break
            except UnavailableError as error:
                refusals.append(error)
        else:
            if refusals:
                raise refusals[0]
        return {"found": [asdict(hardware) for hardware in found]}

    def unpickle(self, path: str) -> dict[str, Any]:
        from normcheck.runtimes.torch.saved import read_saved  # it imports torch

        try:
            places, arrays = read_saved(path)
        except InputError as error:
            return {"problem": str(error)}
        return {"places": places, "arrays": pack(self._scratch / "saved", {str(n): x for n, x in enumerate(arrays)})}

    def load(self, setup: dict[str, Any]) -> dict[str, Any]:
        self._type.preload()
        self._adapter = self._type(Setup(**setup))
        return {"ms": _timed(self._adapter.load)[1]}

    def prepare(self) -> dict[str, Any]:
        return {"ms": _timed(self._adapter.prepare)[1]}

    def signature(self) -> dict[str, Any]:
        return asdict(self._adapter.signature())

    def feed(self, inputs: Packed) -> dict[str, Any]:
        self._inputs = unpack(self._scratch / "inputs", inputs)
        return {}

    def infer(self) -> dict[str, Any]:
        outputs, ms = _timed(lambda: self._adapter.run(self._inputs))
        ms = self._adapter.last_run_ms() or ms
        return {"outputs": pack(self._scratch / "outputs", outputs), "ms": ms}

    def infer_each(self, inputs: Packed) -> dict[str, Any]:
        # The copies, since a runtime may give its own buffers, which the next call writes over.
        outputs = [
            {name: with_structure(as_array(x), ()).copy() for name, x in self._adapter.run(one).items()}
            for one in unpack_many(self._scratch / "inputs", inputs)
        ]
        return {"outputs": pack_many(self._scratch / "outputs", outputs)}

    def decoding(self, verb: str, **arguments: Any) -> dict[str, Any]:
        """A request to the language model of this session."""
        reply: dict[str, Any] = getattr(self._generating, verb)(**arguments)
        return reply

    def join(self, wiring: dict[str, Any]) -> dict[str, Any]:
        """Make the loaded model the next part of that language model."""
        self._generating.parts.append(Part(self._adapter, Wiring.from_json(wiring)))
        self._parts.append(self._adapter)
        return {}

    def select(self, part: int) -> dict[str, Any]:
        self._adapter = self._parts[part]
        return {}

    def observe(self) -> dict[str, Any]:
        return asdict(self._adapter.observe())

    def swap(self) -> dict[str, Any]:
        """Infer on two nets, trade their back ends, infer on both again, and trade back."""
        setup = self._adapter.swap_partner()
        if setup is None:
            return {"answers": []}
        nets: list[Adapter] = [self._adapter, self._type(setup)]
        nets[1].load()
        nets[1].prepare()
        for net in nets:
            net.run(self._inputs)
        nets[0].swap_backends(nets[1])
        answers = [pack(self._scratch / f"swap{n}", net.run(self._inputs)) for n, net in enumerate(nets)]
        nets[0].swap_backends(nets[1])
        nets[1].close()
        return {"answers": answers}

    def sample(self, seconds: float) -> dict[str, Any]:
        run, inputs = self._adapter.run, self._inputs
        warmup_calls, samples = sample(lambda: run(inputs), seconds, self._adapter.last_run_ms)
        return {"warmup_calls": warmup_calls, "samples": samples}

    def block(self, seconds: float) -> dict[str, Any]:
        run, inputs = self._adapter.run, self._inputs
        return {"ms": block(lambda: run(inputs), seconds, self._adapter.last_run_ms)}

    def profile(self, calls: int) -> dict[str, Any]:
        return {"nodes": self._adapter.profile(self._inputs, calls)}

    def record(self) -> dict[str, Any]:
        layers: list[tuple[dict[str, Any], Packed]] = []
        self._adapter.record(
            self._inputs,
            lambda layer, tensors: layers.append((asdict(layer), pack(self._scratch / f"layer{len(layers)}", tensors))),
        )
        return {"layers": layers}

    def follow(self) -> dict[str, Any]:
        return {"route": self._adapter.follow(self._inputs)}

    def close(self) -> dict[str, Any]:
        parts, self._parts, self._generating = self._parts, [], Generating(self._scratch)
        for adapter in parts or [self._adapter]:
            adapter.close()
        del self._adapter
        return {}


def main(role: str, parent: int, address: str) -> None:
    if role == "fork":
        _preload(address)
        with suppress(Exception), importing():
            load_adapter(address).preload()
        serve(_tie_to, lambda: _answer(address))
    if role == "board":
        _restart_with_variables(address)
    if folder := os.environ.get("NORMCHECK_FOLDER"):  # a target's own Python may be a script that goes elsewhere
        os.chdir(folder)
    _tie_to(parent or os.getppid())
    _answer(address)


def _restart_with_variables(address: str) -> None:
    """Start anew if the adapter wants variables. It is asked on the board, since they may name files there."""
    if variables := load_adapter(address).environment(*os.environ["NORMCHECK_CHILD"].split()):
        python = os.environ["NORMCHECK_PYTHON"]
        os.execve(python, [python, sys.argv[0], "child", *sys.argv[2:]], os.environ | variables)


def _preload(address: str) -> None:
    """Import the runtime before anyone asks. If that fails, it fails again in `start`, which says why."""
    with suppress(Exception), importing():
        load_adapter(address).version()


def _answer(address: str) -> NoReturn:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # From here on, whatever a runtime prints goes to the log, and it has no input to read.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _preload(address)
    handler = Handler(Path.cwd())
    for line in requests:
        replies.write(framed(reply_to(handler, line) | {"peak_mb": _peak_mb()}))
        replies.flush()
    os._exit(0)  # a runtime's exit handlers may hang


def reply_to(handler: Handler, line: bytes) -> dict[str, Any]:
    request = json.loads(line)
    with_sensors = request.pop("with_sensors", False)
    try:
        reply: dict[str, Any] = getattr(handler, request.pop("do"))(**request)
        # At once, before an idle processor slows down and cools.
        reply |= {"sensors": machine.sensors()} if with_sensors else {}
    except UnavailableError as error:
        reply = {"failure": "unavailable", "message": str(error)}
    except (InputError, ScratchError) as error:
        reply = {"failure": "input" if isinstance(error, InputError) else "scratch", "message": str(error)}
    except MemoryError as error:
        reply = {"failure": "memory", "message": f"out of memory ({error})"}
    except Exception as error:
        reply = {"failure": "raised", "message": f"{type(error).__name__}: {error}"}
    return reply


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    before = perf_counter()
    result = call()
    return result, round((perf_counter() - before) * 1000, 6)


def _tie_to(parent: int) -> None:
    """Make this process die with its parent, and leave no core file."""
    if sys.platform != "linux":
        return
    import resource

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that call
        os._exit(1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # When the machine runs out of memory, the kernel should pick this process and not the worker.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _peak_mb() -> float | None:
    # Not getrusage: on Linux its maximum starts at the size of the parent.
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) / 1024
    return None
