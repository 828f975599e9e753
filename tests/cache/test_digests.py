"""A large file is hashed once, and again after any change."""

import hashlib
import os
import time

from normcheck.cache import digests


def test_a_change_that_keeps_size_and_date_is_noticed(tmp_path, monkeypatch):
    hashed, plain = [], digests.sha256_of
    monkeypatch.setattr(digests, "sha256_of", lambda path: hashed.append(path) or plain(path))
    monkeypatch.setattr(digests, "_LARGE_BYTES", 1)
    monkeypatch.setattr(digests, "_TICK_SECONDS", 0.05)
    path = tmp_path / "model"
    for content in (b"first", b"other"):
        path.write_bytes(content)
        os.utime(path, (1e9, 1e9))
        time.sleep(0.1)
        assert {digests.remembered_sha256(path) for _ in range(3)} == {hashlib.sha256(content).hexdigest()}
    assert len(hashed) == 2
