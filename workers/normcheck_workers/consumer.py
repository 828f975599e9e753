"""The Celery side of a worker. Each runs in a thread, so that one process can serve several devices."""

import threading

from celery import Celery

from normcheck.schema.broker import CLAIM_TASK, celery_settings
from normcheck_workers.agent import Agent

# Longer than one poll of Redis. Without it, a connection that died in silence is never noticed.
_SOCKET_SECONDS = 30


def start_consumer(agent: Agent, queue: str, broker_url: str) -> threading.Thread:
    """The thread holds nothing that needs saving, so it simply ends with the process."""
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
