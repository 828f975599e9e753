"""What a data set is to the steps of a run, whatever its format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias

from normcheck.signature import Array, Tensors

# What one sample's label is. "class": a whole number, as a 0-d array. "mask": a class for each pixel, as [H, W].
# "boxes": rows of x1, y1, x2, y2 in the pixels of the picture's file, then class, is-crowd and area. "values": anything
# else, such as an embedding, laid out as the data set has it. A clean picture is prepared as the input is.
LabelKind: TypeAlias = Literal["class", "mask", "boxes", "values"]


class Preview(NamedTuple):
    """What a report shows of a sample: a small picture as a data: URL, or the start of its text."""

    picture: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Item:
    """One sample of a batch, without its inputs."""

    # Its place among the data set's samples.
    index: int
    label: Array | None = None
    # For text: its number of tokens. The rest of its row is padding, on the right.
    tokens: int | None = None
    # For a picture: the width and height of its file, and of the model's input.
    file_size: tuple[int, int] | None = None
    fed_size: tuple[int, int] | None = None
    # For a label that is a picture and was prepared as the input is: the span of its values, which is PSNR's peak.
    peak: float | None = None


@dataclass(frozen=True)
class Batch:
    """The inputs of one call. The first rows are those of `items`, and any others only fill a fixed batch."""

    inputs: Tensors
    items: Sequence[Item]
    # The number of rows. 0 for a model that has no axis for the batch, and so takes one sample.
    rows: int
    # The samples that were passed over since the last batch, by index: each one's name, and why it cannot be read.
    unreadable: dict[int, str] = field(default_factory=dict)


class DataSet(Protocol):
    """Samples in a fixed order. It holds no more of them in memory than their names and classes."""

    name: str
    # The number of samples, and the number before any `subset`.
    size: int
    total: int
    label_kind: LabelKind | None
    # The name of each class by its number, as far as they are known, and a sentence on where that order is from.
    classes: Sequence[str]
    class_order: str | None
    # What the user should know, such as files that are no samples.
    warnings: Sequence[str]

    def subset(self, size: int, seed: int) -> "DataSet":
        """A seeded sample in which each class keeps its share, and has at least one sample if there is room."""

    def sample_name(self, index: int) -> str: ...

    def previews(self, indexes: Sequence[int]) -> list[Preview]: ...


class Feed(Protocol):
    """A data set as one model takes it."""

    dataset: DataSet
    batch_size: int
    # What is done to each sample, in words. Feeds of one data set that say the same give the same values.
    preprocessing: str | None

    def batches(self) -> Iterator[Batch]:
        """Each sample once, in order, and the same each time. A last batch may have only `unreadable` ones."""
