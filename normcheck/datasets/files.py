"""The files of a data set, by names with forward slashes: in a folder, in a zip, or one that came alone."""

import errno
import io
import os
import posixpath
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

from normcheck.errors import InputError

# Is told what is about to be unpacked and its amount, and raises if that is too much.
Hold: TypeAlias = Callable[[str, int], None]
# No picture's file is larger, and a zip's list of files of this size names over a million.
MOST_BYTES = 2**27
# The folder in which a zip that normcheck packs has the pictures that a table names by absolute paths.
ABSOLUTE = "_absolute"
_SYSTEM = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|(eh)?thumbs\.db|desktop\.ini|icon\r|@eadir|\$recycle\.bin|lost\+found"
    r"|system volume information|.*:zone\.identifier",
    re.IGNORECASE | re.DOTALL,
)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


class OverLimitError(InputError):
    """More than the service allows. That ends a job, where a sample that cannot be read is only passed over."""


def printable(text: str) -> str:
    """Text that a terminal, JSON and a database all take. File names may hold any bytes."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def beside(name: str, reference: str) -> str:
    """The name of a file that another refers to, as Windows or Unix writes paths."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), reference.strip().replace("\\", "/")))


def key_of(name: str) -> str:
    """A file's name as a zip has it."""
    return printable(ABSOLUTE + name if name.startswith("/") else name)


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn the faults of a disk or of a zip into bad input."""
    try:
        yield
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError) as error:
        reason = getattr(error, "strerror", None) or str(error) or "it ends too soon"
        raise InputError(f"cannot read {printable(name)}: {reason}.") from None


class Files(ABC):
    """What cannot be read raises `OSError` or one of zipfile's errors: see `reading`."""

    # Why a file that the data set names may be missing, and what to do then.
    advice = "Paths start at its folder."

    def __init__(self, hold: Hold | None) -> None:
        self._hold, self._swollen = hold, 0

    def hold(self, what: str, amount: int) -> None:
        try:
            if self._hold:
                self._hold(what, amount)
        except InputError as error:
            raise OverLimitError(str(error)) from None

    def unpack(self, name: str, size: int, packed: int) -> None:
        """Hold the sum of what is packed more than a hundredfold. Honest data seldom is, so it may be of any size."""
        if size > 100 * packed:
            self._swollen += size - 100 * packed
            self.hold(f"the size that {name} unpacks to, beyond 100 times its own", self._swollen)

    @abstractmethod
    def names(self) -> list[str]:
        """Every file but hidden and system ones, sorted. An empty folder is listed too, and ends with a slash."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def open(self, name: str, *, seekable: bool = False) -> IO[bytes]: ...

    def has(self, name: str) -> bool:
        with suppress(OSError):
            return self.size(name) >= 0
        return False

    def head(self, name: str, size: int) -> bytes:
        with reading(name), self.open(name) as file:
            return file.read(size)

    def read(self, name: str) -> bytes:
        if self.size(name) > MOST_BYTES:
            raise OSError(errno.EFBIG, f"it is over {MOST_BYTES >> 20} MiB")
        with self.open(name) as file:
            return file.read()


class Folder(Files):
    """A folder of the user's own. Names may lead out of it, as those in a table can."""

    def __init__(self, root: Path, hold: Hold | None = None) -> None:
        super().__init__(hold)
        self.root, self._prefix = root, os.path.join(root, "")  # noqa: PTH118

    def path(self, name: str) -> str:
        """As text, since a `Path` takes a quarter of the time that a small picture does."""
        return name if os.path.isabs(name) else self._prefix + name  # noqa: PTH117

    def names(self) -> list[str]:
        return sorted(self._walk("", ()))

    def _walk(self, folder: str, above: tuple[str, ...]) -> Iterator[str]:
        real, is_empty = os.path.realpath(self.path(folder)), True
        if real in above:
            raise InputError(f"{printable(self.path(folder))} is a link to a folder that holds it. Remove the link.")
        with reading(self.path(folder)), os.scandir(real) as entries:
            for entry in (one for one in entries if not _SYSTEM.fullmatch(one.name)):
                name, is_empty = folder + entry.name, False
                yield from self._walk(f"{name}/", (*above, real)) if entry.is_dir() else [name]
        if is_empty and folder:
            yield folder

    def size(self, name: str) -> int:
        try:
            status = os.stat(self.path(name))  # noqa: PTH116
        except ValueError:  # it holds a null byte
            raise FileNotFoundError(errno.ENOENT, "no file can have that name") from None
        if not stat.S_ISREG(status.st_mode):  # a pipe would never end
            raise OSError(errno.EINVAL, "it is not a regular file")
        return status.st_size

    def open(self, name: str, *, seekable: bool = False) -> IO[bytes]:
        self.size(name)
        return open(self.path(name), "rb")  # noqa: PTH123

    def read(self, name: str) -> bytes:
        if (size := self.size(name)) > MOST_BYTES:
            return super().read(name)
        with io.FileIO(self.path(name)) as file:
            return file.read(size)


class Alone(Files):
    """One file that was uploaded or downloaded. It leads to no other."""

    advice = "It came alone: name the file on your own disk, or upload a .zip of it with its pictures."

    def __init__(self, path: Path, name: str, hold: Hold | None = None) -> None:
        super().__init__(hold)
        self._paths = {name: path}

    def names(self) -> list[str]:
        return list(self._paths)

    def size(self, name: str) -> int:
        return self._path(name).stat().st_size

    def open(self, name: str, *, seekable: bool = False) -> IO[bytes]:
        return self._path(name).open("rb")

    def _path(self, name: str) -> Path:
        if name not in self._paths:
            raise FileNotFoundError(errno.ENOENT, "it is not part of the data set")
        return self._paths[name]


class Archive(Files):
    """A zip, read in place. A folder that holds all of it is left out of the names."""

    advice = "They must be in the zip, and paths start at its folder there."

    def __init__(self, path: Path, filename: str, hold: Hold | None = None) -> None:
        super().__init__(hold)
        self._path = path
        with reading(filename):
            self._zip = open_zip(filename, Window(path))
        self.unpack(filename, sum(info.file_size for info in self._zip.infolist()), path.stat().st_size)
        members = [(_name_in_zip(info), info) for info in self._zip.infolist()]
        tops = {"".join(name.partition("/")[:2]) for name, _ in members if name}
        tops = {top for top in tops if not _is_hidden(top)}
        wrapper = tops.pop() if len(tops) == 1 and next(iter(tops)).endswith("/") else ""
        self._members: dict[str, zipfile.ZipInfo] = {}
        for name, info in members:
            is_new = self._members.setdefault(name.removeprefix(wrapper), info) is info
            if not (is_new or info.is_dir() or _is_hidden(name)):
                raise InputError(f"{filename} holds {name} twice. Pack it anew.")
        self._members.pop("", None)

    def names(self) -> list[str]:
        names = sorted(name for name in self._members if not _is_hidden(name))
        following = (*names[1:], "")[: len(names)]
        return [a for a, b in zip(names, following, strict=True) if not (a.endswith("/") and b.startswith(a))]

    def size(self, name: str) -> int:
        return self._member(name).file_size

    def open(self, name: str, *, seekable: bool = False) -> IO[bytes]:
        info = self._member(name)
        if not seekable:
            return self._zip.open(info)
        # zipfile seeks by reading from the start again.
        if info.compress_type == zipfile.ZIP_STORED:
            with self._path.open("rb") as file:
                file.seek(info.header_offset + 26)
                start = file.tell() + 4 + sum(int.from_bytes(file.read(2), "little") for _ in ("name", "extra"))
            return io.BufferedReader(Window(self._path, start, info.file_size))
        self.hold(f"the number of bytes that {name} grows by when unpacked", info.file_size - info.compress_size)
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with self._zip.open(info) as packed:
            shutil.copyfileobj(packed, copy)
        copy.seek(0)
        return copy

    def _member(self, name: str) -> zipfile.ZipInfo:
        if (info := self._members.get(name) or self._members.get(key_of(name))) is None:
            raise FileNotFoundError(errno.ENOENT, "it is not part of the data set")
        return info


class Window(io.RawIOBase):
    """A stretch of a file, as a file. It is closed when nothing refers to it any more."""

    def __init__(self, path: Path, start: int = 0, size: int | None = None) -> None:
        self._file = io.FileIO(path)
        self._start, self._end = start, path.stat().st_size if size is None else start + size
        self._file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = (self._start, self._file.tell(), self._end)[whence]
        return self._file.seek(origin + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._end - self._file.tell())]) or 0

    def close(self) -> None:
        with suppress(AttributeError):  # the file could not be opened
            self._file.close()
        super().close()


def open_zip(filename: str, file: IO[bytes] | io.RawIOBase) -> zipfile.ZipFile:
    """Open a zip whose list of files is of a bearable size, and whose files unpack to no more than they say."""
    try:
        archive = zipfile.ZipFile(cast(IO[bytes], _Bounded(file)))
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"{filename} is not a readable zip: {error}. Pack or download it again.") from None
    for info in archive.infolist():
        if info.flag_bits & 1:
            raise InputError(f"{filename} has a password. Pack it without one.")
        # Python holds only these two to the size that the archive states.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{filename} is not packed with deflate, as `zip` and numpy pack. Pack it with those.")
    return archive


class _Bounded:
    """A file that refuses a huge read. zipfile reads its list of files in one, and keeps ten times that in memory."""

    def __init__(self, file: IO[bytes] | io.RawIOBase) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int = -1) -> bytes | None:
        if size > MOST_BYTES:
            raise zipfile.BadZipFile(f"its list of files is over {MOST_BYTES >> 20} MiB")
        return self._file.read(size)


def _name_in_zip(info: zipfile.ZipInfo) -> str:
    name = info.filename
    if not (name.isascii() or info.flag_bits & 0x800):  # macOS writes UTF-8 without saying so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # Windows PowerShell writes backslashes. Those of `printable` stand among forward slashes.
    return printable(name if "/" in name else name.replace("\\", "/")).removeprefix("./").lstrip("/")


def _is_hidden(name: str) -> bool:
    return any(map(_SYSTEM.fullmatch, name.split("/")))
