"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import signal
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from obstore.exceptions import BaseError
from obstore.store import S3Store

from support.servers import Process, free_port, program

KEY, SECRET = "normcheck-test", "not-a-secret-but-never-printed"


class S3:
    def __init__(self, folder):
        ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.endpoint, self._filer = (f"http://127.0.0.1:{ports[f'{part}.port']}" for part in ("s3", "filer"))
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "NO_PROXY": "127.0.0.1",
        }
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        flags = ports | {
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",  # spares an election
            "volume.max": 100,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [program("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())]
        self.process = Process(command, folder / "log", signal.SIGKILL, cwd=folder, env={"HOME": str(folder)})

    def new_place(self):
        """Its URL, and a client of the test's own. A prefix, since each new bucket takes SeaweedFS many seconds."""
        url = f"s3://blobs/{uuid.uuid4().hex}/lab"
        keys = {"access_key_id": KEY, "secret_access_key": SECRET}
        return url, S3Store.from_url(url, endpoint=self.endpoint, **keys, client_options={"allow_http": True})

    def _takes_files(self):
        httpx.post(f"{self._filer}/buckets/blobs/", trust_env=False)
        with suppress(BaseError, FileNotFoundError):
            return self.new_place()[1].put("ready", b"?" * 4096)


@contextmanager
def running_s3():
    # The developer's own settings must not send a test to their cloud.
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="normcheck-s3-") as scratch:
        server = S3(Path(scratch))
        try:
            server.process.until(server._takes_files)
            yield server
        finally:
            server.process.stop()


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server:
        yield server
