"""A model with external data, as Hugging Face's client lays it out."""

import hashlib

import numpy as np
import pytest

from normcheck import InputError
from support import models
from support.running import run_one


def cached(tmp_path, by_xet):
    """A snapshot links into its repository's blobs, and a blob that came by Xet into the whole cache's."""
    weights = models.with_external_data(tmp_path / "source/model.onnx")
    repository = tmp_path / "hub/models--acme--net"
    snapshot = repository / "snapshots/0123/onnx"
    for folder in (snapshot, repository / "blobs"):
        folder.mkdir(parents=True)
    for file in list((tmp_path / "source").iterdir()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        (snapshot / file.name).symlink_to(f"../../../blobs/{digest}")
        blob = repository / "blobs" / digest
        if file.name in by_xet:
            blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
            blob.resolve().parent.mkdir(parents=True, exist_ok=True)
        file.rename(blob.resolve())
    return snapshot / "model.onnx", weights


@pytest.mark.parametrize("by_xet", [(), ("model.onnx",), ("weights.bin",), ("model.onnx", "weights.bin")])
def test_it_opens_whichever_files_came_by_xet(by_xet, tmp_path):
    model, weights = cached(tmp_path, by_xet)
    run = run_one(model, "onnxruntime:cpu", {"x": models.X}, {"y": np.float32(models.X @ weights)})
    assert run.outcome == "pass", run.message


@pytest.mark.parametrize("elsewhere", ["token", "hub/token", "hub/models--other--net/blobs/0a", "other/blobs/0a/0a"])
def test_a_link_to_anywhere_else_is_refused(elsewhere, tmp_path):
    model, _ = cached(tmp_path, ("model.onnx", "weights.bin"))
    blob, private = model.with_name("weights.bin").resolve(), tmp_path / elsewhere
    private.parent.mkdir(parents=True, exist_ok=True)
    blob.rename(private)
    blob.symlink_to(private)
    with pytest.raises(InputError, match="leads outside"):
        run_one(model, "onnxruntime:cpu")
