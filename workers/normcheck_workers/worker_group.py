"""The workers of one process. Each runs in threads of its own, so that one process can serve several devices."""

import logging
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from celery import Celery

from normcheck.cache.blobs import Lend
from normcheck.client import Client, OutageError
from normcheck.errors import InputError, ServiceError
from normcheck.execute.devices import probe_board
from normcheck.schema.broker import CLAIM_TASK, celery_settings
from normcheck.schema.fleet import Device, WorkerOffer
from normcheck_workers.canary import Canary, built_in_job, job_from_file
from normcheck_workers.engine_process import EngineProcess
from normcheck_workers.offers import NativeCode, absent_boards
from normcheck_workers.worker import DeviceWorker

logger = logging.getLogger(__name__)
# Longer than one poll of Redis. Without it, a connection that died in silence is never noticed.
_SOCKET_SECONDS = 30
# The longest pause between two tries of a board that is off.
_LOOK_SECONDS = 30


class WorkerGroup:
    """One worker for each offered device. They start and stop together."""

    def __init__(
        self,
        offers: Sequence[WorkerOffer],
        client: Client,
        lend: Lend,
        code: NativeCode,
        broker_url: str,
        canaries: Sequence[Path] = (),
    ) -> None:
        self._engines: list[EngineProcess] = []
        self._client, self._lend, self._code, self._canaries = client, lend, code, canaries
        self._workers = list(map(self._worker_for, offers))
        self._broker_url = broker_url
        self._consumers: list[threading.Thread] = []
        self._stopping, self._changing = threading.Event(), threading.Lock()

    def _worker_for(self, offer: WorkerOffer) -> DeviceWorker:
        engine, target = EngineProcess(offer, self._code), offer.devices[0].target
        jobs = [job_from_file(model, target) for model in self._canaries]
        with tempfile.TemporaryDirectory(prefix="normcheck-canary-") as scratch:
            canary = Canary(engine, [*jobs, built_in_job(Path(scratch), target)])
        self._engines.append(engine)
        return DeviceWorker(engine, canary, self._client, self._lend)

    def await_boards(self, found: Sequence[Device], offers_for: Callable[[list[Device]], list[WorkerOffer]]) -> None:
        """Keep trying each board that did not open among the `found` devices, and start its workers once it does."""
        for name, reason in absent_boards(found).items():
            logger.warning("the board %s does not open, and is tried again until it does: %s", name, reason)
            others = [device for device in found if device.board != name]
            threading.Thread(target=self._await_board, args=(name, others, offers_for), daemon=True).start()

    def _await_board(
        self, name: str, others: list[Device], offers_for: Callable[[list[Device]], list[WorkerOffer]]
    ) -> None:
        pause = 1
        while not self._stopping.wait(pause) and absent_boards(own := probe_board(name)):
            pause = min(2 * pause, _LOOK_SECONDS)
        while not self._stopping.is_set():
            try:
                with self._changing:
                    known = {worker.offer.name for worker in self._workers}
                    new = (one for one in offers_for([*others, *own]) if one.name not in known)
                    self._workers += map(self._worker_for, () if self._stopping.is_set() else new)
                    self.start()
                return
            except OutageError:
                self._stopping.wait(2)
            except (InputError, ServiceError) as error:
                logger.error("the board %s gets no worker: %s", name, error)
                return

    def start(self) -> None:
        """Register and start each worker that is not running yet. After an outage, call it again for the rest."""
        for worker in self._workers[len(self._consumers) :]:
            queue = worker.start()
            self._consumers.append(_start_consumer(worker, queue, self._broker_url))
            targets = ", ".join(device.target for device in worker.offer.devices)
            logger.info("takes %s from queue %s", targets, queue, extra={"worker": worker.offer.name})

    def is_whole(self) -> bool:
        """Tell whether every started worker is alive. Raises `InputError` once the service has turned one away."""
        for worker in self._workers:
            if worker.refusal:
                raise worker.refusal
        started = zip(self._workers, self._consumers, strict=False)
        return all(worker.is_working() and consumer.is_alive() for worker, consumer in started)

    def stop(self, *, finish_runs: bool) -> None:
        with self._changing:
            self._stopping.set()
        for worker in self._workers:
            worker.stop() if finish_runs else worker.abandon()
        for worker in self._workers:
            worker.leave()
        for engine in self._engines:
            engine.close()


def _start_consumer(worker: DeviceWorker, queue: str, broker_url: str) -> threading.Thread:
    """Start a worker's Celery side in a thread. That holds nothing to save, so it simply ends with the process."""
    app = Celery("normcheck", set_as_current=False)
    app.conf.update(celery_settings(broker_url))
    app.conf.broker_transport_options.update(socket_timeout=_SOCKET_SECONDS, socket_connect_timeout=5)

    def claim() -> None:
        worker.wake()

    # Not shared, or every app in this process would get the first worker's task.
    app.task(name=CLAIM_TASK, shared=False)(claim)

    def consume() -> None:
        app.set_current()
        app.WorkController(
            hostname=worker.offer.name,
            queues=[queue],
            # The worker supervises its own child, which no pool's time limit could.
            pool_cls="solo",
            concurrency=1,
            # Celery has one event loop for the whole process.
            use_eventloop=False,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()

    thread = threading.Thread(target=consume, name=worker.offer.name, daemon=True)
    thread.start()
    return thread
