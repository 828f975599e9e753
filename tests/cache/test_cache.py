"""The bounded cache that the workers of one machine share."""

import errno
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from normcheck.cache import Cache, cache_folder, trim_cache
from normcheck.errors import InputError
from normcheck.schema.spec import File

CONTENTS = [bytes([number]) * 400_000 for number in range(6)]
FILES = [File(filename="m.onnx", sha256=hashlib.sha256(content).hexdigest()) for content in CONTENTS]
A, B, C, D = FILES[:4]


class Borrower:
    def __init__(self):
        self.cache, self.fetched = Cache(), []

    def fetch(self, file):
        self.fetched.append(file)
        self.cache.add([CONTENTS[FILES.index(file)]])

    def lend(self, *files):
        return self.cache.lend(files, self.fetch)

    def use(self, *files):
        for file in files:
            with self.lend(file) as locate:
                assert locate(file).read_bytes() == CONTENTS[FILES.index(file)]

    def kept(self):
        return [file for file in FILES if self.cache.has(file.sha256)]


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Its cache has room for two of the files."""
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NORMCHECK_CACHE_MB", "1")
    return Borrower()


def test_what_was_used_longest_ago_goes_first(worker):
    worker.use(A, B, A, C)
    assert (worker.fetched, worker.kept()) == ([A, B, C], [A, C])


def test_a_job_larger_than_the_cache_runs_and_the_bound_holds_afterwards(worker):
    with worker.lend(A, B, C, D):
        Borrower().use(FILES[4])
        assert worker.kept() == [A, B, C, D]
    assert len(worker.kept()) == 2
    assert not list(cache_folder("pins").glob("*.txt"))


def test_one_file_larger_than_the_cache_evicts_no_other(worker):
    content = bytes(2**20 + 1)
    huge = File(filename="val", sha256=hashlib.sha256(content).hexdigest())
    worker.use(A, B)
    with worker.cache.lend([huge], lambda file: worker.cache.add([content])) as locate:
        assert locate(huge).read_bytes() == content
    assert (worker.kept(), worker.cache.has(huge.sha256)) == ([A, B], False)


def test_another_process_keeps_its_files_until_it_is_killed(worker):
    worker.use(A)
    script = (
        "import sys; from normcheck.cache import Cache\nwith Cache().pinned(sys.argv[1:]): print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, A.sha256], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        worker.use(B, C, D)
        assert worker.kept() == [A, D]
        other.kill()
    worker.use(B)
    assert worker.kept() == [B, D]


def test_workers_that_evict_each_other_always_get_whole_files(worker):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: Borrower().use(*(FILES[start:] + FILES[:start])), range(4)))
    assert 1 <= len(worker.kept()) <= 2


def test_rot_that_leaves_size_and_time_alone_is_fetched_again(worker):
    worker.use(A)
    path = worker.cache.path(A.sha256)
    before = path.stat()
    path.write_bytes(CONTENTS[1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    worker.use(A)
    assert worker.fetched == [A, A]


def test_references_reproducers_and_abandoned_downloads_count_too(worker):
    old = [cache_folder("references") / "old.npz", cache_folder("reproducers") / "old", worker.cache.root / "a.partial"]
    old[1].mkdir()
    for path in (old[0], old[1] / "model.onnx", old[2], under_way := worker.cache.root / "b.partial"):
        path.write_bytes(bytes(2**20))
    for path in old:
        os.utime(path, (0, 0))
    (fresh := cache_folder("references") / "fresh.npz").write_bytes(b"small")
    trim_cache()
    assert [path.exists() for path in (*old, fresh, under_way)] == [False, False, False, True, True]


def test_small_additions_stay_bounded_without_a_look_at_every_entry_for_each(worker, monkeypatch):
    trims, trim = [], Cache.trim
    monkeypatch.setattr(Cache, "trim", lambda self: trims.append(trim(self)))
    for number in range(300):
        (path := cache_folder("references") / f"{number}.npz").write_bytes(bytes(5000))
        trim_cache(path)
        assert len(list(path.parent.iterdir())) * 5000 <= 2**20
    assert path.exists()
    assert len(trims) < 12


@pytest.mark.parametrize("damaged", ["", "2\n", "\0\0\0"])
def test_a_damaged_tally_is_counted_anew(worker, damaged):
    worker.use(A, B)
    (cache_folder("pins") / "tally").write_text(damaged)
    worker.use(C)
    assert worker.kept() == [B, C]


def test_a_full_disk_empties_the_cache_and_then_is_an_error_that_says_so(worker):
    def fetch_with_room_for_one(file):
        def chunks():
            yield b"the start"
            raise OSError(errno.ENOSPC, "No space left on device")

        worker.cache.add(chunks()) if worker.kept() else worker.fetch(file)

    worker.use(A)
    with worker.cache.lend([B], fetch_with_room_for_one):
        assert worker.kept() == [B]
    with pytest.raises(OSError, match="is full"), worker.cache.lend([B, C], fetch_with_room_for_one):
        pass
    assert not list(worker.cache.root.glob("*.partial"))


def test_a_bad_bound_is_named(monkeypatch):
    monkeypatch.setenv("NORMCHECK_CACHE_MB", "10G")
    with pytest.raises(InputError, match="NORMCHECK_CACHE_MB"):
        Cache()
