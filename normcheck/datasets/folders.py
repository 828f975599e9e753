"""Pictures in a folder for each class, or in one folder and with no labels."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from normcheck.datasets.files import Files, printable
from normcheck.datasets.source import Chunks, Classes, Column, Source, stretches
from normcheck.errors import InputError, quoted
from normcheck.signature import Array

_SPLIT = re.compile(r"([a-z]+[-_])?(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval)([-_]?(set|data|\d+))?", re.I)
_PICTURES = re.compile(r"images?|imgs?|jpegimages|pictures|photos|data(set)?|samples|unlabell?ed", re.I)
_ANNOTATIONS = re.compile(r"masks?|labels?|annotations?|segmentationclass", re.I)


class PictureFolders(Source):
    def __init__(self, name: str, files: Files, names: Sequence[str], pictures: list[str]) -> None:
        """`names` are all the files, and `pictures` those that are pictures."""
        super().__init__(name, files)
        self.columns = {"image": Column("picture", by_path=True)}
        root, folders = class_folders(names, pictures)
        if any(map(_PICTURES.fullmatch, folders)) and any(map(_ANNOTATIONS.fullmatch, folders)):
            raise InputError(
                f"{self.name} has the folders {quoted(folders)}, which are no classes. Pair their files in a CSV table "
                "with the columns image and label, or name the folder of pictures alone."
            )
        if len(splits := list(filter(_SPLIT.fullmatch, folders))) >= max(2, len(folders) / 2):
            raise InputError(
                f"{self.name} holds the splits {quoted(splits)}, not classes. "
                f"Name one of them, such as {self.name}/{root}{splits[-1]}, or pack it alone."
            )
        loose = [picture for picture in pictures if "/" not in picture[len(root) :]] if folders else []
        if folders and len(loose) * 2 >= len(pictures):
            raise InputError(
                f"{self.name} has {len(loose):,} pictures beside the folders {quoted(folders)}, so it is not clear "
                "whether those are classes. Move the pictures into their classes, or the folders away."
            )
        self._pictures = [one for one in pictures if "/" in one[len(root) :]] if loose else pictures
        self._loose, self._root = loose, root
        self._count(len(self._pictures))
        self.leave_out(loose, "pictures in no class's folder")
        if folders:
            codes = {folder: code for code, folder in enumerate(folders)}
            of_each = (codes[picture[len(root) :].partition("/")[0]] for picture in self._pictures)
            self.classes = Classes(np.fromiter(of_each, np.int32, self.size), folders)

    def read(self, places: Array, columns: Sequence[str], steps: Iterator[int]) -> Chunks:
        return ({"image": [self._pictures[at] for at in stretch.tolist()]} for stretch in stretches(places, steps))

    def members(self) -> tuple[list[str], Iterable[str]]:
        return [], [*self._pictures, *self._loose]

    def sample_name(self, place: int) -> str:
        return printable(self._pictures[place][len(self._root) :])


def class_folders(names: Sequence[str], pictures: list[str]) -> tuple[str, list[str]]:
    """The folder in which the classes lie, and their sorted names. A flat folder has none.

    An empty class keeps its place, since the model most likely has it.
    """
    root = "".join(os.path.commonprefix([pictures[0], pictures[-1]]).rpartition("/")[:2])  # noqa: RUF071
    if not any("/" in picture[len(root) :] for picture in pictures):
        above, _, own = root.removesuffix("/").rpartition("/")
        if not own or _SPLIT.fullmatch(own) or _PICTURES.fullmatch(own):
            return root, []
        root = above and f"{above}/"
    inside = (name[len(root) :].partition("/") for name in names if name.startswith(root))
    return root, sorted({folder for folder, slash, _ in inside if slash})
