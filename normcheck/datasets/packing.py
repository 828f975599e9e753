"""A data set of several files as one: the zip that the service keeps, which is the same for the same content."""

import hashlib
import os
import posixpath
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, cast

from normcheck.cache.digests import remembered
from normcheck.datasets.files import Folder, key_of, reading
from normcheck.datasets.pictures import starts_as_picture
from normcheck.datasets.source import Source

# The folder that holds everything. More of them stand in for those that a table's paths climb out of.
_WRAPPER = "_/"


@dataclass(frozen=True)
class Bundle:
    """The files of a data set. Those that are no part of it are packed empty, so that a worker can name them too."""

    files: Folder
    tables: list[str]
    pictures: list[str]
    others: list[str]

    @classmethod
    def of(cls, source: Source, path: Path) -> "Bundle | None":
        """None for a data set that is one file already."""
        if not isinstance(files := source.files, Folder):
            return None
        tables, named = source.members()
        pictures = set(named).difference(tables)
        if not path.is_dir():
            found = sorted(filter(files.has, pictures))
            return cls(files, tables, found, []) if found else None
        # A link that leads nowhere is still a sample. A table's row that does is one without its file.
        listed = files.names()
        found = sorted(filter(files.has, pictures) if tables else pictures)
        return cls(files, tables, found, [name for name in listed if name not in pictures and name not in tables])

    def sha256(self) -> str:
        def hashed() -> str:
            self.write((digest := hashlib.sha256()).update)
            return digest.hexdigest()

        return remembered(self._facts(), hashed)

    def write(self, take: Callable[[bytes], object]) -> None:
        """Stream the zip. It is not compressed and has no dates, so that every machine makes the same one."""
        names = [*self.tables, *self.pictures, *self.others]
        # With the table's own folder deep enough in the zip, its paths lead to the same files there.
        above = _WRAPPER * max((name.split("/").count("..") for name in names), default=0)
        root, packed = os.path.join(os.path.realpath(self.files.root), ""), set()  # noqa: PTH118

        @cache
        def is_inside(folder: str) -> bool:
            return (os.path.realpath(folder) + os.sep).startswith(root)

        with zipfile.ZipFile(cast(IO[bytes], _Stream(take)), "w") as archive:
            for place, name in enumerate(names):
                inner = posixpath.normpath(posixpath.join(above, name)) + "/" * name.endswith("/")
                info = zipfile.ZipInfo(_WRAPPER + key_of(inner))
                info.create_system = 3
                if info.filename in packed:
                    continue
                packed.add(info.filename)
                if place < len(self.tables):
                    with reading(name), self.files.open(name) as file:
                        info.file_size = self.files.size(name)
                        with archive.open(info, "w") as member:
                            shutil.copyfileobj(file, member)
                else:
                    is_picture = place < len(self.tables) + len(self.pictures)
                    archive.writestr(info, self._picture(name, is_inside) if is_picture else b"")

    def _picture(self, name: str, is_inside: Callable[[str], bool]) -> bytes:
        """A picture's content. One that cannot be read is packed empty, and so is named as unreadable on a worker too.

        A stranger's table or link could lead to any file of the user's, so of those only true pictures are sent.
        """
        path = self.files.path(name)
        with suppress(OSError):
            is_own = is_inside(os.path.dirname(path)) and not os.path.islink(path)  # noqa: PTH114, PTH120
            if is_own or starts_as_picture(self.files, name):
                return self.files.read(name)
        return b""

    def _facts(self) -> Iterator[tuple[str, os.stat_result | None]]:
        yield f"{os.path.realpath(self.files.root)} with {len(self.tables)} tables", None
        for name in (*self.tables, *self.pictures):
            try:
                yield name, os.stat(self.files.path(name))  # noqa: PTH116
            except OSError:
                yield name, None
        yield from ((name, None) for name in self.others)


class _Stream:
    """A file that can only be written on, so that zipfile never goes back to mend a header."""

    def __init__(self, take: Callable[[bytes], object]) -> None:
        self._take = take

    def write(self, content: bytes) -> int:
        self._take(content)
        return len(content)

    def flush(self) -> None:
        pass
