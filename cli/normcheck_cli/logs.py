"""The log of the service and of the workers: one line for each event, with the run's id as a field."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from normcheck.errors import InputError
from normcheck.reports.wording import printable

# What a logging call may pass as `extra`.
_FIELDS = ("run_id", "job_id", "target", "attempt", "worker", "outcome")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{key}={value}" for key, value in _fields(record).items())
        return printable(" ".join([self.formatTime(record), record.levelname, record.message, *fields]))


def log_to_stderr(level: int = logging.INFO) -> None:
    formatters = {"json": _Json, "text": _Text}
    name = os.environ.get("NORMCHECK_LOG_FORMAT") or ("text" if sys.stderr.isatty() else "json")
    if name.lower() not in formatters:
        raise InputError(f"NORMCHECK_LOG_FORMAT is json or text, not {name!r}.")
    handler = logging.StreamHandler()
    handler.setFormatter(formatters[name.lower()]())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    for package in ("normcheck_api", "normcheck_workers"):
        logging.getLogger(package).setLevel(level)


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {key: getattr(record, key) for key in _FIELDS if hasattr(record, key)}
