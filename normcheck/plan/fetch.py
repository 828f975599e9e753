"""Files from a URL or from `hf://`, cached by content. No error page or partial file is ever kept."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

from normcheck.cache import cache_folder
from normcheck.cache.blobs import CHUNK_BYTES, BlobFolder, BlobWriter, sha256_of
from normcheck.errors import InputError, ServiceError
from normcheck.formats import refuse_placeholder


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
        return unquote(PurePosixPath(str(self)).name) or "download"

    def beside(self, relative: str) -> "Url":
        quoted = relative if self.is_hub else quote(relative)
        return Url(f"{self._without_query().rpartition('/')[0]}/{quoted}")

    @property
    def is_hub(self) -> bool:
        return self.text.lower().startswith("hf://")

    @property
    def hub_kind(self) -> str | None:
        """The Hub keeps data sets apart from models, under `hf://datasets/`."""
        return "dataset" if self.text.lower().startswith("hf://datasets/") else None

    def hub_parts(self) -> tuple[str, str, str | None]:
        """Repository, path and revision of `hf://owner/repo[@revision]/path`."""
        parts = self.text[len("hf://datasets/" if self.hub_kind else "hf://") :].split("/", 2)
        if len(parts) < 3 or not all(parts):
            raise InputError(f"write {self} as hf://OWNER/REPOSITORY/PATH, such as hf://owner/net/onnx/model.onnx.")
        repository, _, revision = parts[1].partition("@")
        return f"{parts[0]}/{repository}", parts[2], revision or None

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


def fetch(url: Url, sha256: str | None = None, check: Callable[[Path], object] = lambda path: None) -> Path:
    """Give the local path of a URL's content, downloading it if it has changed.

    `check` raises if a new download is not what it should be, and then it is not kept.
    """
    if url.is_hub:
        return _from_hub(url, sha256)
    downloads = BlobFolder(cache_folder("downloads"))
    # Named by the whole URL, so that equal file names never meet.
    note = cache_folder("urls") / hashlib.sha256(url.text.encode(errors="replace")).hexdigest()
    known, etag = sha256, None
    if not sha256:
        with suppress(OSError, ValueError):
            known, etag = json.loads(note.read_bytes())
    intact = known is not None and downloads.has(known) and sha256_of(downloads.path(known)) == known
    if sha256 and intact:
        return downloads.path(sha256)
    fresh = download(url, downloads, sha256, etag if intact else None, check)
    if fresh:
        note.write_text(json.dumps(fresh))
    return downloads.path(fresh[0] if fresh else str(known))


def download(
    url: Url,
    into: BlobFolder,
    sha256: str | None = None,
    etag: str | None = None,
    check: Callable[[Path], object] = lambda path: None,
    allow: Callable[[str, int], None] = lambda host, port: None,
    on_chunk: Callable[[int], None] = lambda size: None,
) -> tuple[str, str | None] | None:
    """Download into a folder of blobs.

    Gives the content's hash and ETag, or None if `etag` still holds. `allow` sees each host, also after a redirect, and
    `on_chunk` the size of each piece. Either may raise.
    """
    import httpx  # with its own command line and Rich, a tenth of a second that local files need not pay

    address = url.text
    if url.is_hub:
        from huggingface_hub import hf_hub_url

        repository, path, revision = url.hub_parts()
        try:
            address = hf_hub_url(repository, path, repo_type=url.hub_kind, revision=revision)
        except ValueError as error:
            raise InputError(f"{url}: {error}") from None

    def before(request: httpx.Request) -> None:
        port = request.url.port or (443 if request.url.scheme == "https" else 80)
        if not (request.url.host and 0 < port < 2**16):
            raise httpx.InvalidURL("no host or port")
        allow(request.url.host, port)

    hooks = {"request": [before]}
    direct = dict.fromkeys(("all://localhost", "all://127.0.0.1"))
    headers = {"If-None-Match": etag} if etag else {}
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


def _confirm(url: Url, found: str, promised: str | None) -> None:
    if promised and found != promised:
        raise InputError(f"{url} has SHA-256 {found}, not {promised}. Check the address and --sha256.")


def _from_hub(url: Url, sha256: str | None) -> Path:
    """Download from Hugging Face with its own client, which knows its tokens and mirrors, and caches by content too."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    repository, filename, revision = url.hub_parts()
    try:
        with disable_progress_bars():
            path = Path(hf_hub_download(repository, filename, repo_type=url.hub_kind, revision=revision))
    except (errors.RemoteEntryNotFoundError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise NotThereError(f"cannot download {url}: it does not exist, or needs HF_TOKEN.") from None
    except errors.HFValidationError as error:
        raise InputError(f"{url}: {error}") from None
    except Exception as error:  # its transports have no common base class
        raise ServiceError(f"cannot download {url}: {str(error).strip().splitlines()[0]}") from None
    if sha256:
        _confirm(url, sha256_of(path), sha256)
    return path
