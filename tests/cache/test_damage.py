"""Whatever lies in the place of an entry of the cache, the next use gives the same result and mends it."""

import hashlib
import io
import shutil
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from normcheck import Options, verify
from normcheck.cache import Cache, cache_folder, digests
from normcheck.cache.sealed import open_sealed, read_note, write_note
from normcheck.conformance import suite
from normcheck.diagnosis import reproducer
from normcheck.engine import pickled_tensors
from normcheck.plan.fetch import Url, fetch
from normcheck.schema.spec import File, JobSpec, TensorFile
from support import digits, models
from support.running import run_one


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


def without_a_member(path, neighbour):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as whole, zipfile.ZipFile(path, "w") as rest:
            for name in whole.namelist()[1:]:
                rest.writestr(name, whole.read(name))
    else:
        path.unlink()


DAMAGES = [
    other_arrays,
    without_a_member,
    folder,
    flipped,
    lambda path, neighbour: path.write_bytes(neighbour),
    lambda path, neighbour: path.write_bytes(b""),
    lambda path, neighbour: path.write_bytes(b"\xff\xfe\0 garbage"),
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


def each_damage(*paths):
    """Damage each file in each way, and give way after each, for a use that must mend it."""
    for path in paths:
        for damage in DAMAGES:
            damage(path, b"another entry")
            yield
            assert path.is_file(), damage


def test_a_plain_copy_of_pickled_tensors(entries, tmp_path, monkeypatch, supervision):
    """PyTorch's part is tested with its files. Here a reader only counts."""
    reads = []

    @contextmanager
    def imported(self):
        yield SimpleNamespace(unpickle=lambda path: reads.append(path) or ([["a"], ["b"]], [models.X, -models.X]))

    monkeypatch.setattr(pickled_tensors.Session, "imported", imported)
    monkeypatch.setattr(pickled_tensors, "is_installed", lambda target: True)
    monkeypatch.setenv("NORMCHECK_CACHE_MB", "0")
    (saved := tmp_path / "x.pt").write_bytes(b"\x80\x02 a pickle")
    file = TensorFile(filename="x.pt", sha256="1" * 64)
    spec = JobSpec(model=File(filename="m.onnx", sha256="0" * 64), targets=["onnx:cpu"], inputs=[file])

    def read():
        with np.load(pickled_tensors.unpickled(spec, lambda file: saved, supervision)(file)) as arrays:
            return [arrays[name].tolist() for name in ("arr_0", "arr_1")]

    # The bound holds for what else is there, and spares the copy that is about to be used.
    first, [copy] = read(), entries()
    monkeypatch.delenv("NORMCHECK_CACHE_MB")
    assert (first, read(), read(), len(reads)) == ([models.X.tolist(), (-models.X).tolist()], first, first, 2)
    for count, _ in enumerate(each_damage(copy, copy.with_suffix(".sha256")), 3):
        assert (read(), read(), len(reads)) == (first, first, count)


def test_a_workers_blob_and_the_caches_own_count(entries, tmp_path):
    cache, content = Cache(), b"a model"
    file = File(filename="m.onnx", sha256=hashlib.sha256(content).hexdigest())

    def read():
        with cache.lend([file], lambda file: cache.add([content])) as locate:
            return locate(file).read_bytes()

    read()
    for _ in each_damage(cache.path(file.sha256)):
        assert read() == content
    for _ in each_damage(tmp_path / "cache/pins/tally"):
        cache.path(file.sha256).unlink()
        assert read() == content


def test_a_download_and_its_note(entries, tmp_path, web):
    web.pages["/m.onnx"], url = b"a model", Url(f"{web.url}/m.onnx")
    for _ in each_damage(fetch(url).path, *tmp_path.glob("cache/urls/*")):
        assert fetch(url).path.read_bytes() == b"a model"
    # With no note, nothing says which download to check.
    folder(fetch(url).path, None)
    shutil.rmtree(tmp_path / "cache/urls")
    assert fetch(url).path.read_bytes() == b"a model"


def test_onnxs_operator_cases(entries, tmp_path, monkeypatch):
    from onnx import load
    from onnx.backend.test.case.test_case import TestCase

    model = load(models.save(tmp_path / "m.onnx", "(float[2,4] x) => (float[2,4] y) { y = Neg(x) }"))
    case = TestCase("test_neg", "test_neg", None, None, model, [([models.X], [-models.X])], "node", 1e-3, 1e-7)
    monkeypatch.setattr(suite.loader, "load_model_tests", lambda kind: [case])

    def read():
        with suite.open_suite() as found:
            return found, {path: path.read_bytes() for path in found.folder.rglob("*") if path.is_file()}

    first = found, files = read()
    for _ in each_damage(*files):
        assert read() == first
    index = found.folder / "index"
    index.write_bytes(index.read_bytes().replace(b"0.001", b"1.001"))
    assert read() == first
    shutil.rmtree(found.folder)
    found.folder.write_bytes(b"garbage")
    assert read() == first


def test_a_file_in_a_reproducers_place(entries, tmp_path, monkeypatch):
    monkeypatch.setattr(reproducer, "hashlib", SimpleNamespace(sha256=lambda identity: hashlib.sha256()))
    monkeypatch.setenv("PLANTED", '{"n0": [2, 0]}')
    (place := cache_folder("reproducers") / f"planted-cpu-{hashlib.sha256().hexdigest()[:10]}").write_bytes(b"garbage")
    model = models.save(tmp_path / "m.onnx", "(float[4] x) => (float[4] y) { y = Neg(x) }")
    assert run_one(model, "planted:cpu", diagnose=True).diagnosis.reproducer == str(place)


def test_a_remembered_hash_that_is_another_files_is_not_believed(entries, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_LARGE_BYTES", 1)
    monkeypatch.setattr(digests, "_TICK_SECONDS", -1)
    files = [tmp_path / name for name in "ab"]
    for file in files:
        file.write_text(file.name)
    hashes = [digests.remembered_sha256(file) for file in files]
    shutil.copyfile(*entries())
    assert [digests.remembered_sha256(file) for file in files] == hashes
