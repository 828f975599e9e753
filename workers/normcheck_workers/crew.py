"""The workers of one process."""

import logging
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from normcheck.cache.blobs import Lend
from normcheck.client import Client
from normcheck.schema.fleet import WorkerOffer
from normcheck_workers import known_answer
from normcheck_workers.agent import Agent
from normcheck_workers.canary import Canary
from normcheck_workers.consumer import start_consumer
from normcheck_workers.offers import NativeCode
from normcheck_workers.runner import Runner

logger = logging.getLogger(__name__)


class Crew:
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
        """Call it again after an outage, to start the rest."""
        for agent in self._agents[len(self._consumers) :]:
            queue = agent.join()
            self._consumers.append(start_consumer(agent, queue, self._broker_url))
            targets = ", ".join(device.target for device in agent.offer.devices)
            logger.info("takes %s from queue %s", targets, queue, extra={"worker": agent.offer.name})

    def is_whole(self) -> bool:
        """Raises `InputError` once the service has turned a worker away."""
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
