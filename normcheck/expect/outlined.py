"""An ONNX model that is about to be rewritten. Its large weights stay where they are, in the original file."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from onnx import ModelProto

from normcheck.formats.onnx.proto import outline
from normcheck.plan.model import Model, stage, stage_unwritten
from normcheck.schema.targets import Target


@contextmanager
def outlined(model: Model, reader: Target) -> Iterator[tuple[Model, ModelProto]]:
    """The model in a temporary folder, and its graph, which the caller writes at its `path`.

    The graph has the large weights as external data, so they are neither parsed nor copied, and a runtime can map them.
    """
    with stage(model) as source, stage_unwritten(source) as unwritten:
        weights = unwritten.path.with_suffix(".weights")
        if reader.runtime != "onnx":  # which refuses a file that has a second hard link
            with suppress(OSError):  # another file system
                weights.hardlink_to(source.path.resolve())
        if not weights.exists():
            shutil.copyfile(source.path, weights)
        with_weights = replace(unwritten, external_data=unwritten.external_data | {weights.name: weights})
        yield with_weights, outline(source.path, weights.name)
