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
from normcheck_workers import known_answer
from normcheck_workers.agent import Agent
from normcheck_workers.canary import Canary
from normcheck_workers.offers import NativeCode
from normcheck_workers.runner import Runner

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
        self._agents = []
        for offer in offers:
            runner, target = Runner(offer, code), offer.devices[0].target
            answers = [known_answer.from_file(model, target) for model in canaries]
            answers.append(known_answer.built_in(Path(tempfile.mkdtemp(dir=self._scratch.name)), target))
            self._agents.append(Agent(runner, Canary(runner, answers), client, lend))
        self._broker_url = broker_url
        self._consumers: list[threading.Thread] = []

    def start(self) -> None:
        """Register and start each worker that is not running yet. After an outage, call it again for the rest."""
        for agent in self._agents[len(self._consumers) :]:
            queue = agent.join()
            self._consumers.append(_start_consumer(agent, queue, self._broker_url))
            targets = ", ".join(device.target for device in agent.offer.devices)
            logger.info("takes %s from queue %s", targets, queue, extra={"worker": agent.offer.name})

    def is_whole(self) -> bool:
        """Tell whether every started worker is alive. Raises `InputError` once the service has turned one away."""
        for agent in self._agents:
            if agent.refusal:
                raise agent.refusal
        started = zip(self._agents, self._consumers, strict=False)
        return all(agent.is_working() and consumer.is_alive() for agent, consumer in started)

    def stop(self, *, finish_runs: bool) -> None:
        for agent in self._agents:
            agent.stop() if finish_runs else agent.abandon()
        for agent in self._agents:
            agent.leave()
        self._scratch.cleanup()


def _start_consumer(agent: Agent, queue: str, broker_url: str) -> threading.Thread:
    """Start a worker's Celery side in a thread. That holds nothing to save, so it simply ends with the process."""
    app = Celery("normcheck", set_as_current=False)
    app.conf.update(celery_settings(broker_url))
    app.conf.broker_transport_options.update(socket_timeout=_SOCKET_SECONDS, socket_connect_timeout=5)

    def claim() -> None:
        agent.wake()

    # Not shared, or every app in this process would get the first agent's task.
    app.task(name=CLAIM_TASK, shared=False)(claim)

    def consume() -> None:
        app.set_current()
        app.WorkController(
            hostname=agent.offer.name,
            queues=[queue],
            # The agent supervises its own child, which no pool's time limit could.
            pool_cls="solo",
            concurrency=1,
            # Celery has one event loop for the whole process.
            use_eventloop=False,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()

    thread = threading.Thread(target=consume, name=agent.offer.name, daemon=True)
    thread.start()
    return thread
