"""The service's blobs in S3. Parsers need files, so each API process also has a bounded cache on its disk."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from normcheck.cache import Cache
from normcheck.cache.blobs import CHUNK_BYTES, WrongContentError
from normcheck.client import OutageError
from normcheck.errors import InputError
from normcheck.schema.spec import File, Locate
from normcheck_api.blobs.folder import BlobStore
from normcheck_api.store.database import Database

# With none of these, obstore would ask a cloud's metadata address, which in a lab is a long silence.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_METADATA_ENDPOINT",),
)
# S3 takes 10,000 parts at most, of 5 MiB or more.
_MOST_PARTS, _PART_BYTES = 10_000, 8 * 2**20


class BucketStore(BlobStore):
    def __init__(self, url: str, cache: Path, database: Database, grace_seconds: float) -> None:
        self._url, self._s3 = url, _connect(url)
        with self._asking():
            next(iter(self._s3.list("start-up-check")), None)
        self._cache = Cache(cache)
        super().__init__(self._cache.root, database, grace_seconds)

    def remove(self, sha256: str) -> None:
        with self._asking(), suppress(FileNotFoundError):
            self._s3.delete(_key(sha256))

    def make_room(self) -> None:
        self._cache.make_room()

    @contextmanager
    def lend_files(self, files: Sequence[File], only_sized: Sequence[File] = ()) -> Iterator[Locate]:
        sizes = {file.sha256: self._required_size(file) for file in files}
        whole = [file for file in files if file not in only_sized or sizes[file.sha256] < CHUNK_BYTES]
        with self._cached(whole), tempfile.TemporaryDirectory(prefix="normcheck-") as scratch:
            paths = {file.sha256: self.path(file.sha256) for file in whole}
            # A sparse file tells the size as well as gigabytes from the bucket would.
            for sha256 in sizes.keys() - paths.keys():
                paths[sha256] = Path(scratch, sha256)
                with paths[sha256].open("wb") as stand_in:
                    stand_in.truncate(sizes[sha256])
            yield lambda file: paths[file.sha256]

    @contextmanager
    def _cached(self, files: Sequence[File]) -> Iterator[None]:
        """Keep files in the cache. A large one that looks as it did is not hashed again: that can take minutes."""
        known = [file.sha256 for file in files if self._is_unchanged(file.sha256)]
        with self._cache.pinned(known) if known else nullcontext():
            # One may have been evicted just before it was pinned.
            unsure = [file for file in files if not (file.sha256 in known and self._is_unchanged(file.sha256))]
            with self._cache.lend(unsure, self._fetch):
                stamps = {file.sha256: self._stamp(file.sha256) for file in unsure}
                self._confirmed |= {sha256: stamp for sha256, stamp in stamps.items() if stamp[0] >= CHUNK_BYTES}
                yield

    def _is_unchanged(self, sha256: str) -> bool:
        with suppress(FileNotFoundError):
            return sha256 in self._confirmed and self._confirmed.get(sha256) == self._stamp(sha256)
        return False

    def _fetch(self, file: File) -> None:
        try:
            self._cache.add(self.read(file.sha256))
        except (WrongContentError, FileNotFoundError):
            self._required_size(file)
            raise OutageError(f"{file.filename} came damaged from {self._url}.") from None

    def _stored_size(self, sha256: str) -> int | None:
        with self._asking(), suppress(FileNotFoundError):
            return self._s3.head(_key(sha256))["size"]
        return None

    def _put(self, partial: Path, sha256: str) -> None:
        part_bytes = max(_PART_BYTES, partial.stat().st_size // _MOST_PARTS + 1)
        with self._asking():
            self._s3.put(_key(sha256), partial, chunk_size=part_bytes, max_concurrency=3)

    def _chunks(self, sha256: str) -> Iterator[bytes]:
        with self._asking():
            yield from map(bytes, self._s3.get(_key(sha256)).stream(CHUNK_BYTES))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, ValueError) as error:
            raise OutageError(f"the blob store {self._url} is not usable: {_reason(error)}.") from None


def _connect(url: str) -> S3Store:
    place = re.fullmatch(r"s3://([\w.-]+)(?:/([\w./-]*))?", url, re.ASCII)
    if not place:
        raise InputError("NORMCHECK_BLOB_URL must be like s3://bucket/prefix, with no password or options in it.")
    # Compose passes a variable that is not set as an empty one, and obstore would take that for a value.
    for name in [name for name, value in os.environ.items() if name.startswith("AWS_") and not value]:
        del os.environ[name]
    if not any(all(name in os.environ for name in names) for names in _CREDENTIALS):
        raise InputError(
            "NORMCHECK_BLOB_URL names a bucket, but there are no credentials. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; docs/storage.md shows how to use a role instead."
        )
    for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        if name in os.environ and not re.fullmatch(r"https?://[^\s@]+", os.environ[name]):
            raise InputError(f"{name} must be like https://s3.example.org, with no password in it.")
    try:
        return S3Store(
            place[1],
            prefix=(place[2] or "").strip("/") or None,
            # By default a whole transfer must end in 30 s, and a dead server is tried for 3 minutes.
            client_options={"allow_http": True, "timeout": "1d", "read_timeout": "60s", "connect_timeout": "5s"},
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
        )
    except (BaseError, ValueError) as error:
        raise InputError(f"NORMCHECK_BLOB_URL or an AWS_ variable is wrong: {_reason(error)}.") from None


def _key(sha256: str) -> str:
    """Give a blob's key in the bucket. It is the same as in a folder, so that one can be copied into a bucket."""
    return f"{sha256[:2]}/{sha256}"


def _reason(error: Exception) -> str:
    """Word a failure of the bucket.

    S3's own answer may repeat the key and the signed request, so only its code is passed on.
    """
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    return code[1] if code else re.split(r"[<\n]", str(error))[0].rstrip(" :.")
