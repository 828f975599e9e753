"""What the API and the workers must agree on about Celery. The settings are plain data, so no import is needed."""

import os
import re
import ssl
from typing import Any
from urllib.parse import parse_qsl, urlencode

from normcheck.errors import InputError

# It carries nothing: it tells a worker to claim. A duplicate or lost message therefore does no harm.
CLAIM_TASK = "normcheck.claim"
IN_MEMORY = "memory://localhost/"
_CHECKS = {"required": ssl.CERT_REQUIRED, "optional": ssl.CERT_OPTIONAL, "none": ssl.CERT_NONE}


def celery_settings(broker_url: str) -> dict[str, Any]:
    if not broker_url.startswith(("redis://", "rediss://", "redis+socket://", IN_MEMORY)):
        raise InputError("NORMCHECK_BROKER_URL must be like redis://localhost:6379/0.")
    if "@" in broker_url and re.match(r"rediss?://[^@]*[/?#]", broker_url):
        raise InputError("NORMCHECK_BROKER_URL: in its password, write / as %2F, ? as %3F and # as %23.")
    return {
        **_connection(broker_url),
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


def _connection(broker_url: str) -> dict[str, Any]:
    """Give the broker's address and, for TLS, what makes kombu check the certificate. By itself it checks none."""
    ca_file = os.environ.get("NORMCHECK_BROKER_CA_FILE")
    if not broker_url.startswith("rediss://"):
        if ca_file and broker_url != IN_MEMORY:
            raise InputError("NORMCHECK_BROKER_CA_FILE is set, but NORMCHECK_BROKER_URL has no TLS. Write rediss://.")
        return {"broker_url": broker_url}
    if ca_file:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
        except OSError as error:
            raise InputError(f"NORMCHECK_BROKER_CA_FILE must be a file of PEM certificates: {error}") from None
    # With any of these keys in the URL, kombu would ignore all of ours. So they are taken out, and joined with ours.
    address, _, query = broker_url.partition("?")
    keys = dict(parse_qsl(query))
    tls: dict[str, Any] = {key: keys.pop(key) for key in list(keys) if key.startswith("ssl_")}
    asked = tls.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if asked not in _CHECKS:
        raise InputError("NORMCHECK_BROKER_URL: ssl_cert_reqs must be required, optional or none.")
    tls["ssl_cert_reqs"] = _CHECKS[asked]
    tls["ssl_check_hostname"] = asked != "none" and tls.get("ssl_check_hostname", "").lower() != "false"
    return {
        "broker_url": f"{address}?{urlencode(keys)}" if keys else address,
        "broker_use_ssl": ({"ssl_ca_certs": ca_file} if ca_file else {}) | tls,
    }
