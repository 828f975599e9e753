"""Where the service keeps blobs, which are files named by their SHA-256: in a folder, or in an S3 bucket."""

import re
from pathlib import Path
from urllib.parse import unquote

from normcheck.errors import InputError
from normcheck_api.blobs.bucket import BucketStore
from normcheck_api.blobs.folder import BlobStore
from normcheck_api.settings import Settings
from normcheck_api.store.database import Database


def open_blob_store(settings: Settings, database: Database) -> BlobStore:
    url, grace = settings.blob_url or str(settings.data_dir / "blobs"), settings.blob_grace_seconds
    if url.startswith("s3://"):
        return BucketStore(url, settings.data_dir / "cache", database, grace)
    if url.startswith("file:///"):
        url = unquote(url.removeprefix("file://"))
    elif re.match(r"\w{2,}:", url):
        raise InputError("NORMCHECK_BLOB_URL must be like s3://bucket/prefix, or a folder such as /var/lib/blobs.")
    return BlobStore(Path(url).expanduser(), database, grace)
