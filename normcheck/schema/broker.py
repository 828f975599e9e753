"""What the API and the workers must agree on about Celery. The settings are plain data, so no import is needed."""

import re
from typing import Any

from normcheck.errors import InputError

# It carries nothing: it tells a worker to claim. A duplicate or lost message therefore does no harm.
CLAIM_TASK = "normcheck.claim"
IN_MEMORY = "memory://localhost/"


def celery_settings(broker_url: str) -> dict[str, Any]:
    if not broker_url.startswith(("redis://", "rediss://", "redis+socket://", IN_MEMORY)):
        raise InputError("NORMCHECK_BROKER_URL must be like redis://localhost:6379/0.")
    if "@" in broker_url and re.match(r"rediss?://[^@]*[/?#]", broker_url):
        raise InputError("NORMCHECK_BROKER_URL: in its password, write / as %2F, ? as %3F and # as %23.")
    return {
        "broker_url": broker_url,
        "broker_transport_options": {"polling_interval": 0.05} if broker_url == IN_MEMORY else {},
        "broker_connection_retry_on_startup": True,
        "broker_connection_max_retries": None,
        "accept_content": ["json"],
        "task_ignore_result": True,
        # Acknowledged early: the lease in the database, not the broker, brings back a lost run.
        # Redis's visibility timeout is no lease, since it starts healthy long tasks twice.
        "task_acks_late": False,
        "worker_prefetch_multiplier": 1,
        "worker_enable_remote_control": False,
    }
