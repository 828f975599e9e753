"""Models that a form names by URL. The service fetches only from hosts that its operator listed."""

from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from starlette.exceptions import HTTPException

from normcheck import formats
from normcheck.client import OutageError
from normcheck.errors import InputError, ServiceError
from normcheck.plan.fetch import Url, download
from normcheck.schema.spec import File
from normcheck_api.access.body import MIB
from normcheck_api.service import Service


def fetch_model(
    service: Service, url: Url, sha256: str | None, config: File | None, targets: list[str]
) -> tuple[File, list[File]]:
    """Download a model and its external data into the service's store."""

    def read(path: Path) -> list[str]:
        with service.blobs.lend_files([config] if config else []) as locate:
            second = locate(config) if config else None
            return list(formats.read_model(url.name, path, second, targets)[1].external_data)

    fetched = 0

    def count(size: int) -> None:
        nonlocal fetched
        fetched += size
        if fetched > (most := service.settings.max_upload_mb) * MIB:
            raise HTTPException(413, f"{url} is over this service's limit of {most:g} MiB (NORMCHECK_MAX_UPLOAD_MB).")

    def get(source: Url, filename: str, *, main: bool = False) -> File:
        allow = partial(_allow, service.settings.fetch_hosts)
        fetch = partial(download, source, service.blobs, allow=allow, on_chunk=count)
        try:
            found = fetch(sha256, check=read) if main else fetch()
        except OutageError:  # of the service's own storage
            raise
        except ServiceError as error:
            raise InputError(str(error)) from None
        assert found
        return File(filename=filename, sha256=found[0])

    known = sha256 and service.blobs.has(sha256)
    model = File(filename=url.name, sha256=sha256) if sha256 and known else get(url, url.name, main=True)
    with service.blobs.lend_files([model]) as locate:
        locations = read(locate(model))
    return model, [get(url.beside(location), location) for location in locations]


def _allow(patterns: str, host: str, port: int) -> None:
    # Without a port, a pattern allows every one. Brackets belong to an IPv6 address.
    listed = patterns.lower().replace(",", " ").replace("[", "[[]").split()
    host = f"[{host}]" if ":" in host else host.lower()
    if not any(fnmatchcase(name, pattern) for name in (host, f"{host}:{port}") for pattern in listed):
        raise InputError(
            f"the service may not fetch from {host}:{port}. Its operator can add it to NORMCHECK_FETCH_HOSTS; "
            "`normcheck submit` fetches on your side instead."
        )
