"""Tell what kind of data set a file or a folder is, and open it."""

import posixpath
import re
from pathlib import Path

from normcheck.datasets import arrays
from normcheck.datasets.coco import Coco, is_coco
from normcheck.datasets.delimited import Delimited
from normcheck.datasets.files import Alone, Archive, Files, Folder, Hold, OverLimitError, printable, reading, suffix_of
from normcheck.datasets.folders import PictureFolders, class_folders
from normcheck.datasets.pictures import has_picture_suffix, starts_as_picture
from normcheck.datasets.source import Source
from normcheck.datasets.tables import JsonLines
from normcheck.errors import InputError, quoted
from normcheck.formats import refuse_placeholder
from normcheck.tensors.preprocessing import CONFIG_NAME

_PARQUET, _DELIMITED, _JSON = (".parquet", ".pq"), (".csv", ".tsv", ".tab"), (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*arrays.SUFFIXES, *_PARQUET, *_DELIMITED, *_JSON)
_KINDS = "a folder of class folders or its .zip, .npz, .safetensors, Parquet, CSV, JSON Lines, or COCO's .json"
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
# More than this many beside pictures are their sidecars, one for each.
_MOST_TABLES = 16


def open_source(path: Path, filename: str, *, own_files: bool, hold: Hold | None = None) -> Source:
    """Open what lies at `path`, which the user knows as `filename`. It may be the zip that that was packed into."""
    if path.is_dir():
        if not own_files:
            raise InputError(f"{filename} is a folder, which only its own machine can read.")
        return _in_folder(filename, Folder(path, hold))
    with reading(filename):
        refuse_placeholder(filename, path)
    suffix, member = suffix_of(filename), posixpath.basename(filename)
    alone = Alone(path, member, hold)
    if suffix in _SPREADSHEETS:
        raise InputError(f"{filename} is a workbook. Save its sheet as CSV UTF-8.")
    is_zip = alone.head(member, 4) in (b"PK\x03\x04", b"PK\x05\x06")
    if is_zip or suffix == ".zip":
        archive = Archive(path, filename, hold)
        names = archive.names()
        named = [name for name in names if posixpath.basename(name) == member and suffix in _SUFFIXES]
        if len(named) == 1:
            return _in_files(filename, archive, named)
        if suffix != ".npz":
            return _in_folder(filename, archive)
    # A download lies in the cache under its hash, and has no pictures beside it.
    return _in_files(filename, Folder(path.parent, hold) if own_files and path.name == member else alone, [member])


def _in_files(name: str, files: Files, parts: list[str]) -> Source:
    suffix = suffix_of(parts[0])
    if suffix in arrays.SUFFIXES:
        return arrays.Arrays(name, files, parts[0])
    if suffix in _PARQUET or files.head(parts[0], 4) == b"PAR1":
        from normcheck.datasets.parquet import Parquet  # pyarrow takes a third of a second to import

        return Parquet(name, files, parts)
    if suffix in (*_DELIMITED, ".txt"):
        return Delimited(name, files, parts[0])
    if suffix == ".json" and is_coco(files, parts[0]):
        return Coco(name, files, parts[0], bounded=not isinstance(files, Folder))
    if suffix in _JSON:
        return JsonLines(name, files, parts[0])
    raise InputError(f"{name} is not a data set that normcheck reads. Give {_KINDS}.")


def _in_folder(name: str, files: Files) -> Source:
    names = files.names()
    pictures, others = list[str](), list[str]()
    for one in (one for one in names if not one.endswith("/")):
        is_picture = has_picture_suffix(one) or (suffix_of(one) not in _SUFFIXES and starts_as_picture(files, one))
        (pictures if is_picture else others).append(one)
    source = _described(name, files, names, pictures, [one for one in others if suffix_of(one) in _SUFFIXES])
    if source:
        if pictures and any(column.by_path for column in source.columns.values()):
            listed = set(source.members()[1])
            folders = set(map(posixpath.dirname, listed))
            unlisted = [one for one in pictures if one not in listed and posixpath.dirname(one) in folders]
            source.leave_out(unlisted, f"pictures that {printable(source.members()[0][0])} does not list")
        return source
    if not pictures:
        holds = f"only {quoted(map(printable, others))}" if others else "no files"
        raise InputError(f"{name} has {holds}, and so no samples. Give {_KINDS}.")
    source = PictureFolders(name, files, names, pictures)
    source.leave_out([one for one in others if posixpath.basename(one) != CONFIG_NAME], "no pictures")
    return source


def _described(name: str, files: Files, names: list[str], pictures: list[str], tables: list[str]) -> Source | None:
    """The data set that a table or a COCO file in a folder describes, if the folder is not just its pictures."""
    # A zip that normcheck packed has the files that it does not need as empty ones.
    tables = [one for one in tables if files.has(one) and files.size(one)]
    if pictures and sum(suffix_of(one) not in _PARQUET for one in tables) > _MOST_TABLES:
        tables = [one for one in tables if "/" not in one][:_MOST_TABLES]
    tables = [one for one in tables if suffix_of(one) != ".json" or is_coco(files, one)]
    metadata = [one for one in tables if posixpath.basename(one).lower().startswith("metadata.")]
    groups: dict[str, list[str]] = {}
    for one in metadata or tables:
        folder, own = posixpath.split(one)
        # Shards differ only in their numbers, as in test-00000-of-00002.parquet.
        split = posixpath.join(folder, re.sub(r"\d.*", "*", own)) if suffix_of(one) in _PARQUET else one
        groups.setdefault(split, []).append(one)
    has_classes = bool(pictures) and len(class_folders(names, pictures)[1]) > 1
    found: dict[str, Source | None] = {}
    for split, parts in groups.items():
        # Beside class folders, a table may be mere notes. COCO's files are large, so they are not opened to be counted.
        is_sure = not pictures or bool(metadata) or suffix_of(split) == ".json"
        try:
            source = None if is_sure else _in_files(name, files, parts)
        except InputError as error:
            if not has_classes or isinstance(error, OverLimitError):
                raise InputError(f"{printable(parts[0])} in {error}") from None
            continue
        has_pictures = source and any(column.kind == "picture" for column in source.columns.values())
        # A figure in a README does not make a table's folder one of pictures.
        if not source or has_pictures or (not has_classes and source.size > 2 * len(pictures)):
            found[split] = source
    if len(found) > 1:
        raise InputError(
            f"{name} holds several data sets or splits: {quoted(map(printable, found))}. "
            "Name one file, or a folder that holds only one."
        )
    return next((source or _in_files(name, files, groups[split]) for split, source in found.items()), None)
