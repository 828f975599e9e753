"""The engine, on the one device that a worker owns."""

import errno
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from normcheck.cache.blobs import Lend
from normcheck.client import OutageError
from normcheck.engine.pickled_tensors import unpickled
from normcheck.engine.preparation import prepare, prepare_closer_look
from normcheck.engine.run import run_targets
from normcheck.errors import InputError, ServiceError
from normcheck.expect.sharing import AskMaker, borrowing, making
from normcheck.formats import onnx
from normcheck.plan import Plan, make_plan
from normcheck.plan.size import refuse_oversized
from normcheck.sandbox.boards.transport import is_board_failure
from normcheck.sandbox.device import OwnDevice, taking_turns
from normcheck.sandbox.forks import ForkServers
from normcheck.sandbox.host import is_installed, memory_limit_mb
from normcheck.sandbox.local import LocalTransport
from normcheck.sandbox.supervision import Supervision
from normcheck.sandbox.transport import Transport
from normcheck.schema.fleet import UPLOADED_CODE, CloserLook, WorkerOffer, needs
from normcheck.schema.results import RunResult
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target
from normcheck_workers.offers import NativeCode

logger = logging.getLogger(__name__)
# The names of a job's files can cause these on any machine.
_OF_NAMES = (errno.ENAMETOOLONG, errno.EEXIST, errno.EISDIR, errno.ENOTDIR)


@dataclass(frozen=True)
class DeviceEngine:
    """Does runs on a worker's device, with only the native code that its operator allows."""

    offer: WorkerOffer
    code: NativeCode
    # Its fork servers last as long as this process.
    transport: Transport = field(default_factory=lambda: LocalTransport(ForkServers()))

    def run(
        self,
        spec: JobSpec,
        lend: Lend,
        target: str,
        cancel: threading.Event,
        reference: str | None = None,
        reproducers: Path | None = None,
        expectation: Path | None = None,
        on_lab_failure: Callable[[], None] = lambda: None,
        ask_maker: AskMaker | None = None,
    ) -> RunResult:
        """Do one run. Whatever goes wrong is a result, except an outage of the service while files are fetched.

        `expectation` is the file that a worker's `make_expectation` has written for the job, and `ask_maker` gets a
        closer look from that worker. `on_lab_failure` is called if a disk or a board gave out on the way.
        """
        try:
            own_target = self._on_own_device(target)
            device = self._device_for(spec, own_target, reference)
            with (
                self._planned(spec, lend, own_target, reference, device, cancel) as (plan, supervision),
                borrowing(expectation, ask_maker) if expectation else nullcontext() as shared,
            ):
                watched = replace(supervision, on_lab_failure=on_lab_failure)
                [result] = run_targets(plan, [own_target], watched, reproducers)
                if is_board_failure(result.message):
                    on_lab_failure()
                if shared and shared.was_used and result.environment:
                    result.environment.expectation_from = shared.maker
                return result
        except OutageError:
            raise
        except (InputError, ServiceError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _OF_NAMES:
                on_lab_failure()
            return RunResult(outcome="error", message=f"{self.offer.name} could not set the run up: {error}")
        except MemoryError:
            return RunResult(outcome="error", message=f"{self.offer.name} ran out of memory. Try smaller inputs.")
        except Exception as error:
            logger.exception("internal error", extra={"worker": self.offer.name})
            return RunResult(outcome="error", message=f"Internal error on {self.offer.name}: {error!r}")

    def make_expectation(
        self,
        spec: JobSpec,
        lend: Lend,
        reference: str | None,
        cancel: threading.Event,
        file: Path,
        closer_look: CloserLook | None = None,
    ) -> None:
        """Write what the job's references give, or only one `closer_look`, to a file. It needs no device.

        If that fails, the runs will say why.
        """
        try:
            targets = list(map(Target.parse, spec.targets))
            with (
                self._planned(spec, lend, targets[0], reference, None, cancel) as (plan, supervision),
                making(file, self.offer.name),
            ):
                if closer_look:
                    prepare_closer_look(plan, closer_look, supervision)
                else:
                    prepare(plan, targets, supervision)
        except OutageError:
            raise
        except Exception as error:
            file.unlink(missing_ok=True)
            is_usual = isinstance(error, InputError | ServiceError | OSError)
            logger.warning("no expectation: %s", error, exc_info=not is_usual, extra={"worker": self.offer.name})

    @contextmanager
    def _planned(
        self,
        spec: JobSpec,
        lend: Lend,
        target: Target,
        reference: str | None,
        device: OwnDevice | None,
        cancel: threading.Event,
    ) -> Iterator[tuple[Plan, Supervision]]:
        """Hold the job's files and this worker's place among those of its host, and give the job's plan for it."""
        own_reference = self._on_own_device(reference) if reference else None
        self._refuse_code(needs(spec, target, own_reference))
        # Fetching and hashing the files would disturb another worker's timing too.
        with taking_turns(cancel, device) as in_turn, lend(spec) as locate:
            supervision = replace(in_turn, transport=self.transport)
            plan = make_plan(self._with_base_here(spec), locate, self.code.installed)
            # Planning starts nothing, and tells what the files really are.
            self._refuse_code(plan.needs_of_files)
            if plan.pickled_tensors:
                plan = make_plan(plan.spec, unpickled(spec, locate, supervision), self.code.installed)
                # The service could not see whether the stored outputs are enough.
                needed = plan.choose_reference(is_installed)
                own_reference = needed and (own_reference or needed)
            refuse_oversized(plan, memory_limit_mb(spec.memory_mb))
            yield replace(plan, reference=own_reference), supervision

    def _device_for(self, spec: JobSpec, target: Target, reference: str | None) -> OwnDevice:
        """The device that a run holds while it executes there."""
        own, base = self.offer.devices[0], self._with_base_here(spec).base
        if self.offer.is_hosts_cpu:
            # All workers of a host run their references on its CPU, so only what is under test holds that: the target,
            # the base's, and what a diagnosis makes of them by changing a key.
            tested = [target, *([Target.parse(base.target)] if base and base.target else [])]
            runtimes, plain = {one.runtime for one in tested}, {reference, *onnx.FORMAT.references}
            return OwnDevice("cpu", lambda one: one in tested or (one.runtime in runtimes and str(one) not in plain))
        # A software device is its machine's CPU.
        name = f"{own.board}.cpu" if own.board and own.software else "cpu" if own.software else str(own.id)
        offered = {(device.target, device.index) for device in self.offer.devices}
        return OwnDevice(name, lambda one: (str(one.as_probed()), one.index) in offered)

    def _refuse_code(self, wanted: frozenset[str]) -> None:
        """The service should never send code that is not allowed here, but this machine's operator decides that."""
        if UPLOADED_CODE in wanted and not self.code.allow_uploaded:
            raise InputError("the job brings code, and this worker was not started with --allow-uploaded-code.")

    def _with_base_here(self, spec: JobSpec) -> JobSpec:
        if not (spec.base and spec.base.target):
            return spec
        base = spec.base.model_copy(update={"target": str(self._on_own_device(spec.base.target))})
        return spec.model_copy(update={"base": base})

    def _on_own_device(self, text: str) -> Target:
        """Parse a target. One that names no index runs on whichever device its worker owns."""
        target = Target.parse(text)
        own = [device for device in self.offer.devices if device.target == str(target.as_probed())]
        return target.at_index(own[0].index) if own else target
