"""The workers of one process. Each runs in threads of its own, so that one process can serve several devices."""

import logging
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from celery import Celery

from normcheck.cache.blobs import Lend
from normcheck.client import Client
from normcheck.schema.broker import CLAIM_TASK, celery_settings
from normcheck.schema.fleet import WorkerOffer
from normcheck_workers.canary import Canary, built_in_job, job_from_file
from normcheck_workers.device_engine import DeviceEngine
from normcheck_workers.offers import NativeCode
from normcheck_workers.worker import DeviceWorker

logger = logging.getLogger(__name__)
# Longer than one poll of Redis. Without it, a connection that died in silence is never noticed.
_SOCKET_SECONDS = 30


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
        self._scratch = tempfile.TemporaryDirectory(prefix="normcheck-canary-")
        self._workers = []
        for offer in offers:
            engine, target = DeviceEngine(offer, code), offer.devices[0].target
            jobs = [job_from_file(model, target) for model in canaries]
            jobs.append(built_in_job(Path(tempfile.mkdtemp(dir=self._scratch.name)), target))
            self._workers.append(DeviceWorker(engine, Canary(engine, jobs), client, lend))
        self._broker_url = broker_url
        self._consumers: list[threading.Thread] = []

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
        for worker in self._workers:
            worker.stop() if finish_runs else worker.abandon()
        for worker in self._workers:
            worker.leave()
        self._scratch.cleanup()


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
