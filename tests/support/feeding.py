"""Data sets as a model gets them, with no runtime."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from normcheck import formats
from normcheck.datasets import open_dataset, open_feed
from normcheck.plan.flags import JobFlags
from support import models


def taking(folder, inputs, output="float[?,?] y", name="m.onnx"):
    """A model with these inputs, in ONNX's text syntax, that uses each of them."""
    names = [part.split()[-1] for part in inputs.split(", ")]
    nodes = [f"s{number} = Size({name})" for number, name in enumerate(names)]
    nodes += [f"total = Sum({', '.join(f's{number}' for number in range(len(names)))})", "y = Identity(total)"]
    return models.save(folder / name, f"({inputs}) => ({output}) {{ {' '.join(nodes)} }}")


def request(model, dataset, **flags):
    typed = {key: value if isinstance(value, list | bool | int) else str(value) for key, value in flags.items()}
    return JobFlags(model=str(model), target=["onnx:cpu"], dataset=str(dataset), **typed).request()


@dataclass
class Fed:
    dataset: object
    feed: object
    batches: list

    @property
    def items(self):
        return [item for batch in self.batches for item in batch.items]

    @property
    def labels(self):
        return [item.label.tolist() for item in self.items]

    @property
    def names(self):
        return [self.dataset.sample_name(item.index) for item in self.items]

    @property
    def unreadable(self):
        return {index: reason for batch in self.batches for index, reason in batch.unreadable.items()}

    def rows(self, name="x"):
        """One input of every sample, without what only fills a batch."""
        return [row for batch in self.batches if batch.items for row in batch.inputs[name][: len(batch.items)]]


def feed_of(job, locate=None):
    """With a `locate` of its own, the job's files are not the user's, as on a worker."""
    dataset = open_dataset(job.spec, locate or job.locate, own_files=not locate)
    model_format, model = formats.read_model(job.spec.model.filename, job.locate(job.spec.model))
    return open_feed(dataset, job.spec, locate or job.locate, model, model_format.usual_layout, {})


def read(job, locate=None):
    feed = feed_of(job, locate)
    return Fed(feed.dataset, feed, list(feed.batches()))


def fed(model, dataset, **flags):
    return read(request(model, dataset, **flags))


def picture(path, pixels=0, size=(4, 4), **options):
    """Save these pixels, or a grey picture of one level."""
    array = np.full(size[::-1], pixels, np.uint8) if isinstance(pixels, int) else pixels
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def png(pixels):
    Image.fromarray(np.asarray(pixels, np.uint8)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def pattern(width, height):
    """A colour picture in which no shift, flip or change of channels goes unseen."""
    y, x, channel = np.mgrid[:height, :width, :3]
    return ((x * x * 7 + y * 29 + x * y * 3 + channel * 85) % 256).astype(np.uint8)
