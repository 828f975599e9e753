"""Model file formats, one module each, and the choice of the one that reads a file."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath

from normcheck.errors import InputError
from normcheck.formats import caffe, darknet, magicmind, mnn, module, onnx, openvino_ir, pt2, tensorflow, tflite, torch7
from normcheck.formats.base import Format, ModelInfo
from normcheck.schema.targets import Target

# A file with no telling suffix is tried in this order.
_FORMATS = (
    *(onnx.FORMAT, tflite.FORMAT, tflite.CIRCLE_FORMAT, openvino_ir.FORMAT, tensorflow.FORMAT, mnn.FORMAT),
    *(*caffe.FORMATS, *darknet.FORMATS, pt2.FORMAT, torch7.FORMAT, magicmind.FORMAT),
)


def read_model(
    filename: str, path: Path, config: Path | None = None, targets: Sequence[str] = ()
) -> tuple[Format, ModelInfo]:
    """Read a model by its suffix or, where that says nothing, by its content or the job's targets."""
    stats = (file.stat() for file in (path, config) if file)
    stamp = tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats)
    return _read_model(filename, path, config, tuple(targets), stamp)


@lru_cache(maxsize=64)
def _read_model(
    filename: str, path: Path, config: Path | None, targets: tuple[str, ...], stamp: object
) -> tuple[Format, ModelInfo]:
    refuse_placeholder(filename, path)
    pt2.refuse_pickle(filename, path)
    named = format_by_suffix(filename)
    candidates = [named] if named else [known for known in _FORMATS if known.by_content]
    # MagicMind's files have no customary suffix, and nothing in them that can be recognised.
    if not named and any(magicmind.FORMAT.name in Target.parse(target).adapter.formats for target in targets):
        candidates.append(magicmind.FORMAT)
    for candidate in candidates:
        try:
            return candidate, candidate.read(path, config)
        except InputError as error:
            raise InputError(f"{filename}: {error}") from None
        except Exception as error:  # parsers fail on damaged bytes in every way there is
            if named:
                raise InputError(
                    f"{filename} is not a readable {named.title} model: it is truncated or something else "
                    f"({str(error) or type(error).__name__}). Download or export it again."
                ) from None
    known = ", ".join(f"{candidate.title} ({candidate.suffixes[0]})" for candidate in _FORMATS)
    raise InputError(f"{filename} is not a model in a format that normcheck reads. Export it as one of: {known}.")


def format_by_suffix(filename: str) -> Format | None:
    suffix = PurePosixPath(filename).suffix.lower()
    return next(
        (known for known in (*_FORMATS, magicmind.OLDER_FORMAT, module.FORMAT) if suffix in known.suffixes), None
    )


def refuse_placeholder(filename: str, path: Path) -> None:
    """Refuse, by name, the things that commonly lie where a model or tensor file should be."""
    with path.open("rb") as file:
        head = file.read(256)
    if not head:
        raise InputError(f"{filename} is empty. Download or export it again.")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{filename} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{filename} is a web page, probably a failed download. Fetch the raw file.")
