"""Tensors as `torch.save` writes them. A child reads them, so this process plans from plain copies."""

import argparse
import zipfile
from collections import OrderedDict

import numpy as np
import pytest

from normcheck import InputError, Options, verify
from normcheck.engine.pickled_tensors import for_upload, unpickled
from normcheck.plan import make_plan
from normcheck.plan.request import make_request
from normcheck.sandbox.supervision import ReusedChildren, Supervision
from support import models
from support.running import cli

torch = pytest.importorskip("torch")
ORT = "onnxruntime:cpu"
A, B = torch.tensor([[1.0, 2.5], [-3.0, 4.0]]), torch.tensor([[0.5, -1.0], [8.0, 2.0]])


@pytest.fixture
def model(tmp_path):
    sides = "(float[2,2] a, float[2,2] past_0) => (float[2,2] less, float[2,2] times)"
    return models.save(tmp_path / "m.onnx", sides + "{ less = Sub(a, past_0) \n times = Mul(a, past_0) }")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="x.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture(scope="module")
def supervision():
    """One child reads all the files, and so imports PyTorch once."""
    with ReusedChildren() as children:
        yield Supervision(reuse=children)


@pytest.fixture
def sample(model, supervision):
    def first(inputs, expected=(), **options):
        job = make_request(model, [ORT], Options(**options), inputs=inputs, expected=expected)
        return make_plan(job.spec, unpickled(job.spec, job.locate, supervision)).first_sample()

    return first


def holds_a_and_b(inputs):
    assert {name: (x.dtype, x.tolist()) for name, x in inputs.items()} == {
        "a": (np.float32, A.tolist()),
        "past_0": (np.float32, B.tolist()),
    }


FORMS = {
    "a tuple": (A, B),
    "a list with None": [A, None, B],
    "a dict in another order": {"past_0": B, "a": A},
    "a dict with the module's names": OrderedDict(z=A, y=B),
    "a dict with the outputs too": {"less": A - B, "past_0": B, "a": A},
    "nested tuples": ((A,), [[B]]),
    "a nested name": {"past": [B], "a": A},
    "a nested name that the model lacks": {"a": A, "cache": (None, B)},
    "args and kwargs": ((B,), {"a": A}),
    "bfloat16": (A.bfloat16(), B.bfloat16()),
    "with gradients": (torch.nn.Parameter(A), B.clone().requires_grad_() * 1),
    "a view and a sparse tensor": (A.T.contiguous().T, B.to_sparse()),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_each_tensor_reaches_its_input(content, saved, sample):
    holds_a_and_b(sample([saved(content)]).inputs)


def test_single_tensors_go_by_a_given_name_or_by_the_files(saved, sample):
    older = saved(B, "past_0.pth", _use_new_zipfile_serialization=False)
    holds_a_and_b(sample([older, f"a={saved(A)}"]).inputs)


def test_tensors_from_a_gpu_need_none(saved, sample, monkeypatch):
    # All that a GPU changes in the file is this tag on each storage.
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
    path = saved((A, B))
    assert b"cuda:1" in path.read_bytes()
    holds_a_and_b(sample([path]).inputs)


def test_a_tuple_of_outputs_is_the_models_whatever_is_selected(saved, sample):
    stored = sample([saved((A, B))], [saved((A - B, A * B), "y.pt")], outputs=["times"]).stored
    assert {name: x.tolist() for name, x in stored.items()} == {"times": (A * B).tolist()}


def test_stored_outputs_decide_the_verdict(model, saved, sample):
    sample([saved((A, B))], [saved((B - A, A * B), "y.pt")])  # the second run then finds its copies in the cache

    def verdict(outputs):
        files = {"inputs": saved((A, B)), "expected": saved(outputs, "y.pt")}
        return verify(model, ORT, **files, options=Options(time=0, diagnose=False)).verdict

    assert (verdict((A - B, A * B)), verdict((B - A, A * B))) == ("pass", "fail")


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (argparse.Namespace(a=A), "argparse.Namespace"),
        ({"a": A, "epoch": 3}, r"int at \['epoch'\]"),
        ((A, B, A), "3 tensors"),
        ({"a": A, "pest_0": B}, "no input 'pest_0'"),
        ([], "no tensor"),
    ],
)
def test_other_content_is_refused_by_name(content, word, saved, sample):
    with pytest.raises(InputError, match=word):
        sample([saved(content)])


def test_no_code_of_the_file_runs(saved, sample, tmp_path):
    with pytest.raises(InputError, match=r"x\.pt holds other objects"):
        sample([saved((A, Touches(tmp_path / "touched")))])
    assert not (tmp_path / "touched").exists()


def test_damaged_files_are_refused(saved, sample, tmp_path):
    (tmp_path / "cut.pt").write_bytes(saved((A, B)).read_bytes()[:300])
    with zipfile.ZipFile(tmp_path / "odd.pt", "w") as archive:
        archive.writestr("normcheck_places.npy", "no array")
    for name in ("cut.pt", "odd.pt"):
        with pytest.raises(InputError, match=f"{name} is damaged"):
            sample([tmp_path / name])


def test_an_upload_is_the_plain_copy_under_the_same_name(model, saved):
    job = make_request(model, [ORT], Options(), inputs=[saved((A, B))])
    sent = for_upload(job)
    assert make_plan(job.spec, job.locate).needs_of_files
    plan = make_plan(sent.spec, sent.locate)
    assert (plan.needs_of_files, sent.spec.inputs[0].filename) == (frozenset(), "x.pt")
    holds_a_and_b(plan.first_sample().inputs)


def test_without_torch_the_message_says_how_to_get_it(model, saved, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    result = cli("run", model, "--target", ORT, "--inputs", saved((B + 1, A)), PYTHONPATH=str(tmp_path))
    assert (result.returncode, "x.pt" in result.stderr, "'.[torch]'" in result.stderr) == (2, True, True)
