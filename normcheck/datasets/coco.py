"""COCO's file of annotations, with its pictures."""

import json
import posixpath
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from normcheck.datasets.files import MOST_BYTES, Files, beside, printable, reading
from normcheck.datasets.source import Chunks, Classes, Column, Source, stretches
from normcheck.errors import InputError, quoted
from normcheck.signature import Array

_LISTS = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]')
_MOST_CLASSES = 2**20
# Outlines take most of a file, and ten times that as Python's objects.
_UNUSED = ("segmentation", "keypoints", "coco_url", "flickr_url", "date_captured")


def is_coco(files: Files, name: str) -> bool:
    head = files.head(name, 2**20).replace(b"\0", b"")
    try:
        # A line of a table may list pictures too, but is then whole before the next one starts.
        is_table = bool(json.loads(head.partition(b"\n")[0].decode("utf-8-sig"))) and b"\n{" in head
    except (ValueError, RecursionError):
        is_table = False
    return not is_table and bool(_LISTS.search(head))


class Coco(Source):
    def __init__(self, name: str, files: Files, member: str, *, bounded: bool) -> None:
        """A file that is not the user's own is `bounded` in size, since it is parsed whole."""
        super().__init__(name, files)
        self._member, self.columns = member, {"image": Column("picture", by_path=True)}
        try:
            with reading(member), files.open(member) as file:
                if bounded and files.size(member) > MOST_BYTES:
                    raise InputError(f"{self.name} is over {MOST_BYTES >> 20} MiB of JSON. Send a part of it.")
                files.hold(f"the number of bytes in {self.name}", files.size(member))
                content = json.loads(file.read(), object_hook=_lighter)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name} is not readable JSON: {error}.") from None
        try:
            self._read(content)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{self.name} is not in COCO's form for object detection: {problem}.") from None
        self._find_pictures()

    def _read(self, content: dict[str, Any]) -> None:
        images = content["images"]
        self._count(len(images))
        self._pictures = [str(image["file_name"]) for image in images]
        self._sizes = np.array([(one.get("width") or 0, one.get("height") or 0) for one in images], np.int64)
        places = {str(image["id"]): place for place, image in enumerate(images)}
        if len(places) < len(images):
            raise ValueError("two images have the same id")
        stated = {int(one["id"]): printable(str(one["name"])) for one in content.get("categories", ())}
        if not all(0 <= number < _MOST_CLASSES for number in stated):
            raise ValueError(f"the ids of its categories must be from 0 to {_MOST_CLASSES:,}")
        numbers, strays = array("d"), []
        for one in content.get("annotations", ()):
            x, y, width, height = map(float, one["bbox"])
            if int(one["category_id"]) not in stated:
                raise ValueError(f"an annotation has category {one['category_id']}, which 'categories' lacks")
            if (place := places.get(str(one["image_id"]))) is None:
                strays.append(str(one["image_id"]))
                continue
            area = width * height if one.get("area") is None else float(one["area"])
            crowd = int(one.get("iscrowd") or 0)
            numbers.extend((place, x, y, x + width, y + height, int(one["category_id"]), crowd, area))
        if strays:
            ids = quoted(map(printable, dict.fromkeys(strays)))
            self.warnings.append(f"{len(strays):,} annotations are left out, as {self.name} lists no image {ids}.")
        table = np.array(numbers).reshape(-1, 8)
        if not np.isfinite(table).all():
            raise ValueError("a box has a value that is no number")
        table = table[np.argsort(table[:, 0], kind="stable")]
        owners, self._boxes = table[:, 0].astype(np.int64), np.ascontiguousarray(table[:, 1:])
        self._starts = np.searchsorted(owners, np.arange(self.size + 1))
        if len(table):
            used, self._codes, counts = np.unique(table[:, 5].astype(np.int64), return_inverse=True, return_counts=True)
            # For a sample across all classes, a picture counts as its rarest one.
            rarest, by_rarity = np.full(self.size, -1, np.int32), np.argsort(counts[self._codes], kind="stable")
            pictured, first = np.unique(owners[by_rarity], return_index=True)
            rarest[pictured] = self._codes[by_rarity][first]
            self.classes = Classes(rarest, [str(number) for number in used], stated, "COCO's category ids")

    def _find_pictures(self) -> None:
        """Look where COCO's own download, Roboflow, CVAT and FiftyOne put them."""
        stem = posixpath.splitext(posixpath.basename(self._member))[0]
        splits = dict.fromkeys((stem.rpartition("_")[2], stem.partition("_")[2], stem))
        own = [form.format(split) for split in splits if split for form in ("{}", "images/{}", "{}/images")]
        folders = [up + folder for up in ("", "../") for folder in (*own, ".", "images", "data", "JPEGImages")]
        tried = self._pictures[:: max(1, self.size // 16)]
        places = [(folder, bare) for bare in (False, True) for folder in folders]
        found = [sum(self.files.has(self._named(*place, picture)) for picture in tried) for place in places]
        if not any(found):
            raise InputError(
                f"the pictures of {self.name}, such as {printable(tried[0])!r}, are not beside it, nor in a folder "
                f"images or {next(filter(None, splits), 'data')} beside it or one above. {self.files.advice}"
            )
        self._place = places[found.index(max(found))]

    def _named(self, folder: str, bare: bool, picture: str) -> str:
        """Labelling tools leave the paths of their own machines, so a picture may go by its `bare` file name."""
        return beside(self._member, posixpath.join(folder, re.split(r"[/\\]", picture)[-1] if bare else picture))

    def boxes(self, place: int, numbers: Array) -> Array:
        """A picture's boxes. `numbers` has the model's number for each of the classes."""
        span = slice(self._starts[place], self._starts[place + 1])
        boxes = self._boxes[span].copy()
        boxes[:, 4] = numbers[self._codes[span]]
        return boxes

    def read(self, places: Array, columns: Sequence[str], steps: Iterator[int]) -> Chunks:
        for stretch in stretches(places, steps):
            yield {"image": [self._named(*self._place, self._pictures[at]) for at in stretch.tolist()]}

    def members(self) -> tuple[list[str], Iterable[str]]:
        return [self._member], (self._named(*self._place, picture) for picture in self._pictures)

    def sample_name(self, place: int) -> str:
        return printable(self._pictures[place])

    def stated_size(self, place: int) -> tuple[int, int] | None:
        width, height = self._sizes[place].tolist()
        return (width, height) if width > 0 and height > 0 else None


def _lighter(entry: dict[str, Any]) -> dict[str, Any]:
    for key in _UNUSED:
        entry.pop(key, None)
    return entry
