"""A model and its options reach nothing outside the job. `private` stands for any other file on the machine."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from normcheck import InputError, Options
from normcheck.errors import ServiceError
from normcheck.plan import make_plan
from normcheck.plan.fetch import Url
from normcheck.plan.request import make_request
from normcheck.sandbox.launch import without_secrets
from normcheck.schema.spec import Base
from normcheck.schema.targets import Target
from support import models
from support.running import run_one
from support.servers import free_port


@pytest.fixture
def private(tmp_path):
    path = tmp_path / "private.bin"
    path.write_bytes(bytes(8000))
    return path


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "job/m.onnx")


def requested(model, **files):
    return make_request(model, ["onnx:cpu"], Options(), **files)


def external(*entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    for key, value in entries:
        tensor.external_data.add(key=key, value=value)
    return tensor


def node(**attributes):
    return helper.make_node("Constant", [], ["c"], **attributes)


def branch(tensor):
    return node(then_branch=helper.make_graph([], "inner", [], [], [tensor]))


PLACES = {
    "weights": lambda model, tensor: model.graph.initializer.append(tensor),
    "constant": lambda model, tensor: model.graph.node.append(node(value=tensor)),
    "subgraph": lambda model, tensor: model.graph.node.append(branch(tensor)),
    "function": lambda model, tensor: model.functions.add(node=[node(value=tensor)]),
    "subgraph in a function": lambda model, tensor: model.functions.add(node=[branch(tensor)]),
    "default": lambda model, tensor: model.functions.add(attribute_proto=[helper.make_attribute("a", tensor)]),
    "sparse": lambda model, tensor: model.graph.sparse_initializer.add(values=tensor),
    "sparse list": lambda model, tensor: model.graph.node[0].attribute.add().sparse_tensors.add(indices=tensor),
    "training": lambda model, tensor: model.training_info.add().algorithm.initializer.append(tensor),
}


def changed(model, change, *arguments):
    proto, path = onnx.load(model), model.with_name("changed.onnx")
    change(proto, *arguments)
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize("place", PLACES)
def test_external_data_is_found_and_confined_wherever_it_is_named(place, model, private):
    model.with_name("w.bin").write_bytes(bytes(4))
    fine = changed(model, PLACES[place], external(("location", "w.bin")))
    assert [file.filename for file in requested(fine).spec.external_data] == ["w.bin"]
    for location in (str(private), "../private.bin", "a/../../private.bin", "..\\x", "C:x", "*/_ORT_MEM_ADDR_/*", "."):
        with pytest.raises(InputError, match="lies outside"):
            requested(changed(model, PLACES[place], external(("location", location))))


def test_other_ways_in_which_an_onnx_file_names_a_path(model, private):
    for first in (("location", str(private)), ("basepath", str(private.parent))):
        with pytest.raises(InputError, match="one place"):
            requested(changed(model, PLACES["weights"], external(first, ("location", "private.bin"))))
    context = helper.make_node("EPContext", [], ["c"], embed_mode=0, ep_cache_context=str(private))
    with pytest.raises(InputError, match="lies outside"):
        requested(changed(model, lambda proto: proto.graph.node.append(context)))
    onnx.save_tensor(external(("location", str(private))), model.with_name("x.pb"))
    with pytest.raises(InputError, match="another file"):
        run_one(model, "onnx:cpu", [model.with_name("x.pb")])


def test_an_mnn_operator_cannot_name_a_path(private, tmp_path):
    pytest.importorskip("MNN")
    given = {"type": "Input", "name": "x", "outputIndexes": [0], "main_type": "Input", "main": {"dims": [1]}}
    reading = {"type": "ReLU", "name": "y", "inputIndexes": [0], "outputIndexes": [1], "externalPath": str(private)}
    plain = {key: value for key, value in reading.items() if key != "externalPath"}
    source, converted = tmp_path / "m.json", tmp_path / "m.mnn"
    for net in ({"oplists": [given, reading]}, {"oplists": [given, plain], "subgraphs": [{"nodes": [reading]}]}):
        source.write_text(json.dumps({**net, "tensorName": ["x", "y"]}))
        program = [sys.executable, "-c", "import sys, _tools; _tools.mnnconvert(sys.argv)"]
        subprocess.run([*program, "-f", "JSON", "--modelFile", source, "--MNNModel", converted], check=True)
        with pytest.raises(InputError, match=private.name):
            requested(converted)
        converted.unlink()


@pytest.mark.parametrize("link", ["data/private.bin", "data"])
def test_a_link_cannot_lead_out_of_the_models_folder(link, model, private):
    path = model.parent / link
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(private if path.suffix else private.parent)
    with pytest.raises(InputError, match="leads outside"):
        requested(changed(model, PLACES["weights"], external(("location", "data/private.bin"))))


def test_a_package_cannot_name_a_model_outside_itself(model, private):
    (model.parent / "metadata").mkdir()
    model.with_name("link.tflite").symlink_to(private)
    for name in ("../private.bin", str(private), "link.tflite"):
        (model.parent / "metadata/MANIFEST").write_text(json.dumps({"models": [name]}))
        with pytest.raises(InputError, match="outside"):
            requested(model.parent)


def test_archives_are_never_unpacked_or_unpickled(model, tmp_path):
    np.save(tmp_path / "x.npy", models.X)
    with zipfile.ZipFile(model.with_name("x.npz"), "w") as archive:
        archive.writestr(f"{tmp_path}/escaped.npy", (tmp_path / "x.npy").read_bytes())
    with pytest.raises(InputError, match="no input"):
        run_one(model, "onnx:cpu", [model.with_name("x.npz")])

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "escaped.npy"), "w")

    np.savez(model.with_name("x.npz"), x=np.array([Trap()]))
    with pytest.raises(InputError, match="Python objects"):
        run_one(model, "onnx:cpu", [model.with_name("x.npz")])
    assert not (tmp_path / "escaped.npy").exists()


def test_a_target_names_only_files_that_came_with_the_job(model, private):
    job, schedule = requested(model), f"opencv:cpu,backend=halide,schedule={private}"
    for change in ({"targets": [schedule]}, {"reference": schedule}, {"base": Base(target=schedule)}):
        with pytest.raises(InputError, match="attachment"):
            make_plan(job.spec.model_copy(update=change), job.locate)
    for key in ("env", "pool", "backend"):
        with pytest.raises(InputError, match=key):
            Target.parse(f"opencv:cpu,{key}={private}")


def test_which_variables_a_child_inherits():
    needed = ["PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "TOKENIZERS_PARALLELISM", "XAUTHORITY", "PYTHONPATH"]
    secret = ["NORMCHECK_URL", "normcheck_token", "AWS_ACCESS_KEY_ID", "PGPASSWORD", "HF_TOKEN", "SSH_AUTH_SOCK"]
    variables = dict.fromkeys(needed + secret, "x") | {"https_proxy": "http://me:secret@proxy.example"}
    assert list(without_secrets(variables)) == needed


@pytest.mark.parametrize(
    "address",
    [
        "http://me:secret@HOST/m.onnx",
        "http://secret@HOST",
        "http://me:secret/secret@HOST/m.onnx",
        "http://me:secret?secret@HOST/m.onnx",
        "http://HOST/m.onnx?key=secret@x#secret",
    ],
)
def test_no_error_shows_the_secret_in_a_url(address):
    address = address.replace("HOST", f"127.0.0.1:{free_port()}")
    with pytest.raises((InputError, ServiceError), match=r"127\.0\.0\.1") as caught:
        requested(address)
    assert "secret" not in str(caught.value) + Url(address).name
