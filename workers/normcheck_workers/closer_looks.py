"""A failed run's questions to the worker that made its job's expectation."""

import logging
import threading
import uuid
from pathlib import Path

from normcheck.cache.blobs import BlobFolder
from normcheck.client import Client
from normcheck.errors import InputError, ServiceError
from normcheck.schema.fleet import CloserLook, Lease, LookRequest

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25


def ask_maker(
    client: Client, worker_id: str, lease: Lease, cancel: threading.Event, folder: Path, question: CloserLook
) -> Path | None:
    """Wait for a closer look, and give its file. None if the run must take it by itself, as in an outage."""
    request = LookRequest(id=uuid.uuid4().hex, lease=lease, question=question)
    try:
        while not (reply := client.ask_closer_look(worker_id, request)).done:
            if cancel.wait(_POLL_SECONDS):
                return None
        if reply.sha256 is None:
            return None
        client.download(reply.sha256, blobs := BlobFolder(folder))
    except (ServiceError, InputError, OSError) as error:
        logger.warning("the closer look cannot be had, so it is taken here: %s", error, extra={"run_id": lease.run_id})
        return None
    return blobs.path(reply.sha256)
