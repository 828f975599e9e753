"""Which environment variables a child may inherit. Runtimes and drivers read too many to list those instead."""

import re
from collections.abc import Mapping
from functools import lru_cache

_SETTING = re.compile(r"(NORMCHECK|CELERY|AWS|REDIS|REDISCLI|POSTGRES|DATABASE|S3)_|PG[A-Z]+$", re.IGNORECASE)
_SECRET = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|(TOKEN|APIKEY|(?<![A-Z])(KEY|AUTH|JWT|PASS|PAT|DSN))S?(?![A-Z])", re.IGNORECASE
)
_URL_WITH_LOGIN = re.compile(r"://[^/\s]*@")


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _is_secret(name, value)}


@lru_cache(maxsize=1024)
def _is_secret(name: str, value: str) -> bool:
    return bool(_SETTING.match(name) or _SECRET.search(name) or _URL_WITH_LOGIN.search(value))
