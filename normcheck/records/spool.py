"""Arrays that wait in a file, so that the logits of many steps take no memory."""

import tempfile
from typing import Self

import numpy as np

from normcheck.errors import InputError
from normcheck.signature import Array


class Spool:
    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile()
        self._starts: list[int] = []
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def add(self, array: Array) -> None:
        try:
            self._starts.append(self._file.seek(0, 2))
            np.save(self._file, array, allow_pickle=False)
        except OSError as error:
            raise InputError(f"the disk of {tempfile.gettempdir()} is full or cannot be written: {error}") from None

    def __getitem__(self, number: int) -> Array:
        self._file.seek(self._starts[number])
        return np.lib.format.read_array(self._file, allow_pickle=False)
