"""The worker's copies of the service's blobs."""

from contextlib import AbstractContextManager

from normcheck.cache import Cache, trim_cache
from normcheck.client import Client, NotFoundError
from normcheck.errors import ServiceError
from normcheck.schema.spec import File, JobSpec, Locate


class BlobCache:
    def __init__(self, client: Client) -> None:
        self._client, self._cache = client, Cache()
        trim_cache()  # the bound may have been lowered

    def lend(self, spec: JobSpec) -> AbstractContextManager[Locate]:
        return self._cache.lend(spec.files(), self._fetch)

    def _fetch(self, file: File) -> None:
        try:
            self._client.download(file.sha256, self._cache)
        except NotFoundError:
            raise ServiceError(
                f"the service's copy of {file.filename} was lost or damaged. Submit the job again, to upload it anew."
            ) from None
