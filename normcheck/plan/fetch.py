"""Files from a URL or from `hf://`, cached by content. No error page or partial file is ever kept."""

import hashlib
import json
import os
import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from normcheck.cache import Cache, cache_folder, trim_cache
from normcheck.cache.blobs import CHUNK_BYTES, BlobFolder, BlobWriter, sha256_of
from normcheck.cache.sealed import read_note, write_note
from normcheck.errors import InputError, ServiceError
from normcheck.formats import refuse_placeholder
from normcheck.schema.codecs import SHA256

if TYPE_CHECKING:
    from huggingface_hub import HfUri


class NotThereError(InputError):
    pass


@dataclass(frozen=True)
class Url:
    text: str

    @staticmethod
    def matches(source: object) -> bool:
        return isinstance(source, str) and source.lower().startswith(("http://", "https://", "hf://"))

    @property
    def name(self) -> str:
        # A path on the Hub is not encoded, and may hold ? and #.
        name = PurePosixPath(self.text).name if self.is_hub else unquote(PurePosixPath(str(self)).name)
        return name or "download"

    def beside(self, relative: str) -> "Url":
        own, relative = (self.text, relative) if self.is_hub else (self._without_query(), quote(relative))
        return Url(f"{own.rpartition('/')[0]}/{relative}")

    @property
    def is_hub(self) -> bool:
        return self.text.lower().startswith("hf://")

    @property
    def is_hub_repository(self) -> bool:
        """Whether it names a whole repository on the Hub, and no file in it."""
        return self.is_hub and not self._parsed().path_in_repo

    def hub_file(self) -> "HfUri":
        """Read `hf://[TYPE/]OWNER/REPOSITORY[@REVISION]/PATH` as the Hub's own library does."""
        parsed = self._parsed()
        if not parsed.path_in_repo:
            raise self._malformed()
        # HTTP would follow these into another repository, with a token that is meant for this one.
        if not {".", ".."}.isdisjoint([*parsed.path_in_repo.split("/"), parsed.revision]):
            raise InputError(f"{self} must not have . or .. as a part of its path.")
        return parsed

    def _parsed(self) -> "HfUri":
        from huggingface_hub import parse_hf_uri

        try:
            parsed = parse_hf_uri("hf://" + self.text[len("hf://") :].rstrip("/"))
        except ValueError:  # its message would repeat any login
            raise self._malformed() from None
        if parsed.is_bucket:
            raise InputError(f"{self} is in a bucket, and normcheck reads only repositories. Download it first.")
        return parsed

    def _malformed(self) -> InputError:
        return InputError(f"write {self} as hf://OWNER/REPOSITORY/PATH, such as hf://owner/net@v1/onnx/model.onnx.")

    def __str__(self) -> str:
        """Write the URL without the parts that may hold a secret."""
        scheme, _, rest = self.text.partition("://")
        authority = re.split("[/?#]", rest)[0]
        # What is no port is the start of a password that holds one of those three characters.
        cut_short = not re.fullmatch(r"(\[.*\]|[^:]*)(:\d+)?", authority.rpartition("@")[2])
        login = (rest if cut_short else authority).rfind("@") + 1
        return f"{scheme}://{re.split('[?#]', rest[login:])[0]}"

    def _without_query(self) -> str:
        return self.text.partition("#")[0].partition("?")[0]


class Download:
    """A URL's content on this machine. It is not evicted from the cache for as long as this object lives."""

    def __init__(self, path: Path, *, is_cached: bool = True) -> None:
        self.path, pin = path, ExitStack()
        if is_cached:
            with suppress(OSError):  # nothing is evicted from a cache that cannot be written
                pin.enter_context(Cache().pinned([path.name]))
        weakref.finalize(self, pin.close)


def fetch(url: Url, sha256: str | None = None, check: Callable[[Path], object] = lambda path: None) -> Download:
    """Give a URL's content, downloading it if it has changed.

    `check` raises if a new download is not what it should be, and then it is not kept.
    """
    if url.is_hub:
        return Download(_from_hub(url, sha256), is_cached=False)
    downloads = BlobFolder(cache_folder("downloads"))
    # Named by the whole URL, so that equal file names never meet.
    note = cache_folder("urls") / hashlib.sha256(url.text.encode(errors="replace")).hexdigest()
    known, etag = (sha256, None) if sha256 else json.loads(read_note(note) or "[null, null]")
    # It is held before it is checked, so that no other process evicts it in between.
    is_there = known and re.fullmatch(SHA256, known) and downloads.path(known).exists()
    kept = Download(downloads.path(known)) if is_there else None
    if kept and not downloads.use_if_intact(kept.path.name):
        kept = None
    if sha256 and kept:
        return kept
    fresh = download(url, downloads, sha256, etag if kept else None, check)
    if fresh is None:
        assert kept
        with suppress(OSError):
            os.utime(note)
        return kept
    kept = Download(downloads.path(fresh[0]))
    write_note(note, json.dumps(fresh))
    trim_cache(kept.path, note)
    return kept


def download(
    url: Url,
    into: BlobFolder,
    sha256: str | None = None,
    etag: str | None = None,
    check: Callable[[Path], object] = lambda path: None,
    allow: Callable[[str, int], None] = lambda host, port: None,
    on_chunk: Callable[[int], None] = lambda size: None,
    token_for: Callable[[str], bool] = lambda repository: False,
) -> tuple[str, str | None] | None:
    """Download into a folder of blobs.

    Gives the content's hash and ETag, or None if `etag` still holds. `allow` sees each host, also after a redirect, and
    `on_chunk` the size of each piece. Either may raise. The Hub gets this machine's token only for a repository that
    `token_for` accepts, given as `owner/name` for a model and with its type in front otherwise.
    """
    import httpx  # with its own command line and Rich, a tenth of a second that local files need not pay

    address, headers = url.text, {"If-None-Match": etag} if etag else {}
    if url.is_hub:
        address, login = _hub_request(url, token_for)
        # httpx drops this header when it is redirected to another host or port.
        headers |= login

    def before(request: httpx.Request) -> None:
        port = request.url.port or (443 if request.url.scheme == "https" else 80)
        if not (request.url.host and 0 < port < 2**16):
            raise httpx.InvalidURL("no host or port")
        allow(request.url.host, port)

    hooks = {"request": [before]}
    direct = dict.fromkeys(("all://localhost", "all://127.0.0.1"))
    try:
        with (
            httpx.Client(follow_redirects=True, timeout=60, event_hooks=hooks, mounts=direct) as http,
            http.stream("GET", address, headers=headers) as response,
        ):
            if etag and response.status_code == 304:
                return None
            if (status := response.status_code) != 200:
                kind = ServiceError if status >= 500 or status == 429 else NotThereError
                raise kind(f"cannot download {url}: the server answered {status} {response.reason_phrase}.")
            with BlobWriter(into) as writer:
                for chunk in response.iter_bytes(CHUNK_BYTES):
                    on_chunk(len(chunk))
                    writer.write(chunk)
                _confirm(url, writer.sha256(), sha256)
                refuse_placeholder(str(url), writer.so_far())
                check(writer.so_far())
                return writer.commit(), response.headers.get("etag")
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError):
        raise InputError(f"{url} is not a valid URL, or redirects to one that is not.") from None
    except httpx.HTTPError as error:
        raise ServiceError(f"cannot download {url}: {error or type(error).__name__}") from None


def _hub_request(url: Url, token_for: Callable[[str], bool]) -> tuple[str, dict[str, str]]:
    """Give the address of a file on the Hub, and the header with the token if that is to go along."""
    from huggingface_hub import get_token, hf_hub_url

    file = url.hub_file()
    try:
        address = hf_hub_url(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision)
    except ValueError as error:
        raise InputError(f"{url}: {error}") from None
    token = get_token() if token_for(file.id if file.type == "model" else f"{file.type}s/{file.id}") else None
    return address, {"Authorization": f"Bearer {token}"} if token else {}


def _confirm(url: Url, found: str, promised: str | None) -> None:
    if promised and found != promised:
        raise InputError(f"{url} has SHA-256 {found}, not {promised}. Check the address and --sha256.")


def _from_hub(url: Url, sha256: str | None) -> Path:
    """Download from Hugging Face with its own client, which knows its tokens and mirrors, and caches by content too."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    file = url.hub_file()
    try:
        with disable_progress_bars():
            path = Path(hf_hub_download(file.id, file.path_in_repo, repo_type=file.type, revision=file.revision))
    except (errors.RemoteEntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise NotThereError(f"cannot download {url}: it does not exist, or needs HF_TOKEN.") from None
    except errors.HFValidationError as error:
        raise InputError(f"{url}: {error}") from None
    except Exception as error:  # its transports have no common base class
        raise ServiceError(f"cannot download {url}: {str(error).strip().splitlines()[0]}") from None
    if sha256:
        _confirm(url, sha256_of(path), sha256)
    return path
