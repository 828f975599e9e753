"""The released version: its source from git, and what it once wrote and said."""

import io
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

COMMIT = "9738be0"
ROOT = Path(__file__).parents[2]
RECORDED = ROOT / "tests/compatibility/release"
_SOURCE_FOLDERS = ("api", "cli", "migrations", "workers")

# Python imports `sitecustomize` as it starts, so this runs in every process that inherits the PYTHONPATH.
_NOTE_MODULES = """
import sys

def note(event, arguments):
    file = getattr(arguments[0], "co_filename", "") if event == "exec" else ""
    if "/normcheck" in file and "/site-packages/" not in file:
        with open({notes!r}, "a") as notes:
            print(file, file=notes)

sys.addaudithook(note)
"""


class Release:
    """The release's source in a folder. A process that is given `environment` runs it in place of today's."""

    def __init__(self, folder, startup_code=""):
        command = ["git", "-C", ROOT, "archive", COMMIT, "normcheck", *_SOURCE_FOLDERS]
        archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
        if not archive:
            pytest.skip(f"the release, commit {COMMIT}, is not in this clone")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4 on
            files.extractall(folder)
        self._folder, self._notes = folder, folder / "modules.txt"
        (folder / "sitecustomize.py").write_text(_NOTE_MODULES.format(notes=str(self._notes)) + startup_code)
        folders = [folder, *(folder / name for name in _SOURCE_FOLDERS)]
        # Without the second, `python -m` would look in the current folder first, which may be today's checkout.
        self.environment = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONSAFEPATH": "1"}

    def assert_it_ran(self, *modules):
        """Since the last call, its processes have imported these files of the release, and none of today's."""
        imported = set(map(Path, self._notes.read_text().splitlines()))
        self._notes.unlink()
        assert {self._folder / module for module in modules} <= imported
        assert not [file for file in imported if file.is_relative_to(ROOT) and not file.is_relative_to(self._folder)]


def without_origins(text):
    """URLs become paths, since each service listens on another port."""
    return re.sub(r"http://127\.0\.0\.1:\d+", "", text)


def assert_holds(today, recorded, varying=(), place="the answer"):
    """Today's document has each recorded key with the same value, and may have more.

    A key in `varying` need only keep its type.
    """
    if isinstance(recorded, dict):
        assert isinstance(today, dict), place
        for key, value in recorded.items():
            assert key in today, f"{place} has lost '{key}'"
            if key in varying:
                assert type(today[key]) is type(value), f"{place}.{key}"
            else:
                assert_holds(today[key], value, varying, f"{place}.{key}")
    elif isinstance(recorded, list):
        assert isinstance(today, list), place
        assert len(today) == len(recorded), place
        for index, value in enumerate(recorded):
            assert_holds(today[index], value, varying, f"{place}[{index}]")
    else:
        assert today == recorded, f"{place} is {today!r}, and was {recorded!r}"
