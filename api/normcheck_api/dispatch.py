"""Wake workers through Celery. This may fail at any time: the reconciler wakes them again."""

import logging
from collections.abc import Iterable

from celery import Celery

from normcheck.schema.broker import CLAIM_TASK, celery_settings

logger = logging.getLogger(__name__)
# With Celery's defaults, publishing to a frozen Redis blocks for over 30 s.
_IMPATIENT = {"max_retries": 0, "socket_timeout": 1, "socket_connect_timeout": 1}


class Dispatcher:
    """The service's end of the broker. A task carries no run: it only tells a worker to claim one."""

    def __init__(self, broker_url: str) -> None:
        self._celery = Celery("normcheck", set_as_current=False)
        self._celery.conf.update(celery_settings(broker_url), task_publish_retry=False)
        self._celery.conf.broker_transport_options.update(_IMPATIENT)
        self._failing = False

    def wake(self, queues: Iterable[str]) -> None:
        """Send one task to each queue named, as often as it is named."""
        try:
            for queue in queues:
                self._celery.send_task(CLAIM_TASK, queue=queue)
                self._failing = False
        except Exception as error:  # kombu passes on whatever its transport raises
            self._note_failure(error)

    def is_reachable(self) -> bool:
        try:
            with self._celery.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
        except Exception as error:
            self._note_failure(error)
            return False
        return True

    def _note_failure(self, error: Exception) -> None:
        if not self._failing:
            hint = " For a private CA, set NORMCHECK_BROKER_CA_FILE." * ("CERTIFICATE_VERIFY_FAILED" in str(error))
            logger.warning("the broker does not answer, so runs wait in the database: %s%s", error, hint)
        self._failing = True

    def close(self) -> None:
        self._celery.close()
