"""One target in one child process, as typed calls."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from normcheck.errors import InputError
from normcheck.runtimes.base import Hardware, Observation, Setup
from normcheck.runtimes.layers import Layer
from normcheck.runtimes.torch.route import Route
from normcheck.runtimes.wiring import Wiring
from normcheck.sandbox import meter
from normcheck.sandbox.host import host_before_start, this_host
from normcheck.sandbox.sampling import percentile
from normcheck.sandbox.supervision import Child, RunError, RuntimeRaisedError, Supervision
from normcheck.sandbox.wire import Packed, pack, pack_many, unpack, unpack_many
from normcheck.schema.results import Environment, Latency
from normcheck.schema.targets import Target
from normcheck.signature import Array, Signature, TensorInfo, Tensors

_SIGNATURE = TypeAdapter(Signature)
_ROUTE = TypeAdapter(Route)
_LAYER = TypeAdapter(Layer)
MOST_NAMED_NODES = 200
_MOST_ALIKE = 4


class Processor(NamedTuple):
    """What bears on a verdict, of a processor that may not be this process's."""

    emulated: bool
    is_arm: bool
    lacks_vnni: bool


class Session:
    """One model on one target. `environment` and `latency` fill as they are learnt, so that they outlast a crash."""

    def __init__(self, target: Target, supervision: Supervision, *, timed: bool = False) -> None:
        self.target = target
        self.environment = Environment(host=host_before_start(target), runtime=target.runtime, board=target.board)
        # Known once the child of a target with its own Python has started.
        self.processor: Processor | None = None
        self.latency = Latency()
        self._supervision, self._timed = supervision, timed

    @contextmanager
    def started(self) -> Iterator["Session"]:
        """Start the child, and find the target's device."""
        with self.imported():
            self._find_device()
            yield self

    @contextmanager
    def imported(self) -> Iterator["Session"]:
        """Start the child, which imports the runtime. A worker holds its device while a session on it lasts."""
        with ExitStack() as stack:
            stack.enter_context(self._supervision.turns.holding(self.target))
            if reuse := self._supervision.reuse:
                self._child = reuse.child(self.target, self._supervision, timed=self._timed)
                stack.enter_context(self._child.at_work())
            else:
                self._child = stack.enter_context(Child(self.target, self._supervision, timed=self._timed))
            self._start()
            try:
                yield self
            finally:
                self.latency.peak_memory_mb = round(self._child.peak_mb, 1)
                self.environment.temperature_c = self._child.sensors.get("temperature_c")
                self.environment.clock_mhz = self._child.sensors.get("clock_mhz")

    def _start(self) -> None:
        target = self.target
        try:
            reply = self._child.ask("start", "starting", address=target.address, describe=target.has_own_python)
        except RunError as error:
            if target.board and error.outcome == "crash":  # it has not seen the model yet
                said = error.log.rpartition("\n")[2]
                message = f"{target} is not available: its runtime does not start. {error.message} {said}"
                raise RunError("unavailable", message.strip(), error.log) from None
            raise
        seen = {"python": reply["python"]}
        if machine := reply.get("machine"):
            self.processor = Processor(*(machine.pop(name) for name in Processor._fields))
            seen |= machine if target.board or self.processor.emulated else {}
        self.environment.runtime_version = reply["version"]
        self.environment.host = this_host().model_copy(update=seen)

    def probe(self, device: str, index: int | None = None) -> list[Hardware]:
        try:
            reply = self._child.ask("probe", "probing the device", device=device, index=index)
        except RuntimeRaisedError as error:
            raise RunError("unavailable", error.message, error.log) from None
        found = [Hardware(**one) for one in reply["found"]]
        if self.processor and self.processor.emulated:
            # A runtime names the processor that the emulator claims to be.
            is_cpu = self.target.adapter.devices[device].kind == "cpu"
            return [replace(one, software=True, name=None if is_cpu else one.name) for one in found]
        return found

    def unpickle(self, file: Path) -> tuple[list[list[str | int]], list[Array]]:
        """The keys and indexes that lead to each tensor of a file from `torch.save`, and those tensors."""
        reply = self._child.ask("unpickle", "reading tensors", path=self._child.process.send(file))
        if problem := reply.get("problem"):
            raise InputError(problem)
        return reply["places"], list(self._collect("saved", reply["arrays"]).values())

    def _find_device(self) -> None:
        target, environment = self.target, self.environment
        listed = self.probe(target.device, target.index)
        found = {one.index: one for one in listed if one.options == target.probed_options}
        if not found:
            lacking = ", ".join(f"{key}={value}" for key, value in target.probed_options.items())
            message = f"{target} is not available: this build has no {lacking}. One that has can be named with env=."
            raise RunError("unavailable", message)
        if target.index not in found:
            raise RunError("unavailable", f"{target} is not available: the indexes here are {sorted(found)}.")
        hardware = found[target.index]
        environment.device_name = hardware.name or environment.host.cpu
        environment.device_index, environment.driver_version = hardware.index, hardware.driver
        environment.software_device = hardware.software
        if hardware.software and not self._supervision.allow_software:
            why = "not an accelerator. Check the driver, or accept it"
            if self.processor and self.processor.emulated:
                why = "whose times mean nothing. Accept it"
            message = f"{environment.device_name} is a software device, {why} with --allow-software."
            raise RunError("unavailable", f"{target} is not available: {message}")

    def open(self, setup: Setup) -> None:
        self.latency.first_ms, setup = None, self._as_the_child_sees(setup)
        with self._refusals():
            self.latency.load_ms = self._child.ask("load", "loading the model", setup=asdict(setup))["ms"]
        with self._refusals(), _naming(TensorInfo(name, None, tuple(shape)) for name, shape in setup.shapes.items()):
            self.latency.prepare_ms = self._child.ask("prepare", "preparing the model")["ms"]

    def signature(self) -> Signature:
        with self._refusals():
            return _SIGNATURE.validate_python(self._child.ask("signature", "describing the model"))

    def infer(self, inputs: Tensors) -> Tensors:
        self._feed(inputs)
        with self._refusals(), _naming(TensorInfo.of(name, array) for name, array in inputs.items()):
            reply = self._child.ask("infer", "inferring")
        if self.latency.first_ms is None:
            self.latency.first_ms = reply["ms"]
        return self._collect("outputs", reply["outputs"])

    def infer_each(self, calls: Sequence[Tensors]) -> list[Tensors]:
        """The outputs of many calls, in one request. Each request has the whole time limit."""
        process = self._child.process
        packed = pack_many(process.folder / "inputs", calls)
        process.push("inputs")
        self._child.renew_time_limit()
        with _naming(TensorInfo.of(name, array) for name, array in calls[0].items()):
            reply = self._child.ask("infer_each", "inferring", inputs=packed)
        process.pull("outputs")
        return unpack_many(process.folder / "outputs", reply["outputs"])

    def join(self, wiring: Wiring) -> None:
        """Make the model that was opened last the next part of a language model."""
        self._child.ask("join", "preparing the model", wiring=asdict(wiring))

    def select(self, part: int) -> None:
        """Choose the part that `observe` and `signature` tell of."""
        self._child.ask("select", "describing the model", part=part)

    def decoding(self, verb: str, step: str, *, timed_for: float = 0, **arguments: object) -> dict[str, Any]:
        """One request to `generating.py`, with the whole time limit. Any logits in its reply come as an array."""
        self._child.renew_time_limit()
        with self._refusals(), self._supervision.alone(self.target) if timed_for else nullcontext():
            reply = self._child.ask("decoding", step, timed_for=timed_for, verb=verb, **arguments)
        self.latency.peak_memory_mb = round(self._child.peak_mb, 1)
        if "logits" in reply:
            self.latency.first_ms = self.latency.first_ms or reply["ms"]
            reply["logits"] = self._collect("outputs", reply["logits"])["logits"]
        return reply

    def observe(self) -> Observation:
        reply = self._child.ask("observe", "reporting where the model ran")
        seen = Observation(reply["device"], reply["precision"], reply["placement"], reply["operators"])
        self.environment.device, self.environment.precision = seen.device, seen.precision
        self.environment.placement = {device: len(nodes) for device, nodes in seen.placement.items() if nodes}
        self.environment.fallback_nodes = seen.elsewhere[:MOST_NAMED_NODES]
        return seen

    def follow(self, inputs: Tensors) -> Route:
        """The route that these inputs take through a live module's code."""
        self._feed(inputs)
        return _ROUTE.validate_python(self._child.ask("follow", "following its code")["route"])

    def infer_swapped(self, inputs: Tensors) -> list[Tensors]:
        """The outputs of two nets that have traded back ends; none where the runtime cannot do that."""
        self._feed(inputs)
        reply = self._child.ask("swap", "swapping back ends")
        return [self._collect(f"swap{n}", packed) for n, packed in enumerate(reply["answers"])]

    def time(self, inputs: Tensors, seconds: float) -> None:
        self._feed(inputs)
        with self._supervision.alone(self.target):
            reply = self._child.ask("sample", "being timed", timed_for=seconds, seconds=seconds)
        latency = self.latency
        latency.warmup_calls, latency.samples_ms = reply["warmup_calls"], reply["samples"]
        latency.p50_ms, latency.p90_ms, latency.p99_ms = (percentile(reply["samples"], p) for p in (50, 90, 99))

    def time_block(self, seconds: float) -> float:
        """The median call of a short turn on the last inputs, after which the process is paused."""
        # The pair's budget bounds the number of blocks, so each has the whole time limit.
        self._child.renew_time_limit()
        ms: float = self._child.ask("block", "being timed", seconds=seconds)["ms"]
        self.pause()
        return ms

    def pause(self) -> None:
        """Stop all its threads, and the processes that it has started, until the next request."""
        self._child.pause()

    def profile(self, calls: int) -> list[tuple[str, str, float]]:
        """Each node's name, operator and ms in a call, on the last inputs."""
        with self._supervision.alone(self.target):
            return [tuple(row) for row in self._child.ask("profile", "being profiled", calls=calls)["nodes"]]

    def record(self, inputs: Tensors) -> Iterator[tuple[Layer, Tensors]]:
        """Each layer of one call, with its outputs."""
        self._feed(inputs)
        for number, (layer, packed) in enumerate(self._child.ask("record", "recording its layers")["layers"]):
            yield _LAYER.validate_python(layer), self._collect(f"layer{number}", packed)

    def close(self) -> None:
        self._child.ask("close", "closing the model")

    def log_tail(self) -> str:
        return self._child.log_tail()

    @meter.waiting()
    def _as_the_child_sees(self, setup: Setup) -> Setup:
        """Send the model's files, and give the setup with the paths that they have at the child."""
        send = self._child.process.send
        return replace(
            setup,
            model=send(Path(setup.model), setup.external_data),
            config=setup.config and send(Path(setup.config)),
            options=setup.options | {key: send(Path(setup.options[key])) for key in self.target.files},
            custom_ops={name: send(Path(path)) for name, path in setup.custom_ops.items()},
            timed=self._timed,
        )

    def _feed(self, inputs: Tensors) -> None:
        packed = pack(self._child.process.folder / "inputs", inputs)
        self._child.process.push("inputs")
        self._child.ask("feed", "taking its inputs", inputs=packed)

    def _collect(self, name: str, packed: Packed) -> Tensors:
        self._child.process.pull(name)
        return unpack(self._child.process.folder / name, packed)

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        """Turn an exception before the first answer into a refusal. After that answer, the runtime has broken down."""
        try:
            yield
        except RuntimeRaisedError as error:
            if self.latency.first_ms is None:
                error.outcome = "unsupported"
            raise


@contextmanager
def _naming(inputs: Iterable[TensorInfo]) -> Iterator[None]:
    """Add the inputs' shapes to a runtime's error. Many of one shape, as a cache's are, go by the first name."""
    try:
        yield
    except RunError as error:
        alike: dict[str, list[str]] = {}
        for info in inputs:
            alike.setdefault(str(info), []).append(info.name)
        shapes = [
            f"{name} {shape}"
            for shape, names in alike.items()
            for name in (names if len(names) <= _MOST_ALIKE else [f"{names[0]} and {len(names) - 1} more"])
        ]
        if shapes and error.outcome != "cancelled":
            error.message = f"{error.message.rstrip('.')}. It was fed {', '.join(shapes)}."
        raise
