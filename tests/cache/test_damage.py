"""Whatever lies in the place of an entry of the reference cache, the next run gives the same result and mends it."""

import io
import shutil

import numpy as np
import pytest

from normcheck import Options, verify
from normcheck.cache import digests
from normcheck.cache.sealed import open_sealed, read_note, write_note
from support import digits, models


def other_arrays(path, neighbour):
    np.savez(content := io.BytesIO(), np.zeros(3), structures=b"[[]]")
    path.write_bytes(content.getvalue())


def folder(path, neighbour):
    path.unlink()
    (path / "inner").mkdir(parents=True)


def flipped(path, neighbour):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = [
    other_arrays,
    folder,
    flipped,
    lambda path, neighbour: path.write_bytes(neighbour),
    lambda path, neighbour: path.write_bytes(b""),
    lambda path, neighbour: path.write_bytes(path.read_bytes()[:-1]),
]


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/references/*"))


@pytest.mark.parametrize("damage", DAMAGES)
def test_no_damage_opens(damage, tmp_path):
    for name in "ab":
        write_note(tmp_path / name, name * 100)
    assert read_note(tmp_path / "a") == "a" * 100
    damage(tmp_path / "a", (tmp_path / "b").read_bytes())
    assert read_note(tmp_path / "a") is None
    write_note(tmp_path / "a", "mended")
    assert read_note(tmp_path / "a") == "mended"


@pytest.mark.parametrize("kind", ["generated", "data set"])
def test_a_run_with_every_entry_damaged(kind, entries, tmp_path):
    if kind == "generated":
        model, files = models.save(tmp_path / "m.onnx", "(float[n,4] x) => (float[n,4] y) { y = Softmax(x) }"), {}
    else:
        model, files = digits.model(tmp_path / "m.onnx", "n"), {"dataset": digits.npz(tmp_path / "d.npz", 20)}

    def run():
        [run] = verify(model, "onnxruntime:cpu", **files, options=Options(time=0, diagnose=False)).runs
        return run.outcome, run.worst_norms(), [metric.reference for metric in run.metrics]

    first, paths = run(), entries()
    assert {path.suffix for path in paths} == ({".npz", ".zip"} if files else {".npz"})
    contents = [path.read_bytes() for path in paths]
    for number, path in enumerate(paths):
        DAMAGES[number % len(DAMAGES)](path, contents[number - 1])
    assert (first[1].linf is not None, run(), entries()) == (True, first, paths)
    for path in paths:
        open_sealed(path).close()


def test_a_remembered_hash_that_is_another_files_is_not_believed(entries, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_LARGE_BYTES", 1)
    monkeypatch.setattr(digests, "_TICK_SECONDS", -1)
    files = [tmp_path / name for name in "ab"]
    for file in files:
        file.write_text(file.name)
    hashes = [digests.remembered_sha256(file) for file in files]
    shutil.copyfile(*entries())
    assert [digests.remembered_sha256(file) for file in files] == hashes
