"""The table of options: every way to give an option leads to the same job, and a job leads back to its flags."""

import io
import json
import shlex
from contextlib import closing
from datetime import UTC, datetime
from random import Random

import numpy as np
import pytest
from starlette.datastructures import FormData, UploadFile
from typer.main import get_command

from normcheck import Job, Run
from normcheck.plan.flags import JobFlags
from normcheck.plan.jobfile import read_job_file
from normcheck.reports.command import reproduce
from normcheck.schema.spec import FILE_FLAGS, FLAGS, TYPED_FLAGS, JobSpec
from normcheck_api.routes.form import spec_from_form
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_cli.main import make_app
from support import models

LIMITS = [["0"], ["1e-3"], ["y=0.25"], ["0.5", "a=b=0.125"]]
# What may be typed for each option. None of it is the default.
EXAMPLES = {
    "model": ["other.onnx"],
    "sha256": [],  # it leaves no trace in a job
    "target": [["onnxruntime:cpu,threads=2"]],
    "reference": ["onnx:cpu"],
    "output": [["y"], ["y", "a b"]],
    "checks": ["signature,repeat", "Signature first-run", "none"],
    "no_fallback": [True],
    "allow_fallback": [True],
    "allow_software": [True],
    "no_diagnose": [True],
    "diagnose_time": [5, 0.5],
    "config": ["in.npz"],
    "reference_model": [["other.onnx"], ["other.onnx", "third.onnx"]],
    "custom_op": [["Mine=in.npz"], ["Mine=in.npz", "Theirs"]],
    "inputs": [["x=x.npy"], ["x=x.npy", "in.npz"], ["test_data_set_0"]],
    "expected": [["y=x.npy"], ["test_data_set_0"]],
    "base_model": ["other.onnx"],
    "base_config": ["in.npz"],
    "zero_missing": [True],
    "layout": [["nhwc"], ["NHWC", "x=NCHW"]],
    "image_size": ["8x4", "16"],
    "image_mean": ["1,2,3", "-0.5"],
    "image_scale": ["1/255", "[0.5, 1/3, 2]"],
    "image_order": ["BGR"],
    "image_std": ["0.5,0.25,2", "58"],
    "image_resize": [256],
    "image_filter": ["Bicubic"],
    "dataset": ["in.npz"],
    "classes": ["names.txt"],
    "preprocessor": ["names.txt"],
    "tokenizer": ["names.txt"],
    "metric": [["top5"], ["top1,cosine", "map"]],
    "max_drop": ["2%", "0"],
    "limit": [50],
    "batch": [8],
    "generate": [16],
    "context": [128],
    "prompt": [["Once, upon a time"], ["a=b, c", "it's"]],
    "prompts": ["names.txt"],
    "shape": [["x=2x4"], ["n=3", "a=b=[1, 3]", "scalar="]],
    "range": [["-1:1"], ["0:1e-9", "a=b=0:255"]],
    "seed": [3, 2**63 - 1],
    "declare_input": [["x=float32[n,?,4]:NCHW"], ["x=[]", "w=:nhwc"]],
    "declare_output": [["y=int64"]],
    **dict.fromkeys(["l1", "linf", "rel_max", "rtol", "atol", "cosine", "agreement"], LIMITS),
    "top_k": [["5"], ["1", "y=2"]],
    "sweep": [["n=1,2"], ["n=1,2", "x=1x3,2x3"]],
    "time": [0, 0.25],
    "profile": [True],
    "margin": ["150%", "0.07", "0"],
    "allow_change": [True],
    "compare_time": [9],
    "baseline": ["main"],
    "base_target": ["onnx:cpu"],
    "timeout": [7],
    "memory": [500],
    "queue_timeout": [0, 30],
    "priority": [-5],
    "name": ["it's $HOME", "--café"],
    "project": ["acme/vision"],
    "branch": ["main"],
    "commit": ["0123"],
    "label": [["team=a=b", "empty="]],
}
PLAIN = {"model": "net.onnx", "target": ["openvino:cpu"]}
ONE_BY_ONE = [PLAIN | {key: value} for key, values in EXAMPLES.items() for value in values]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    models.two_outputs(folder / "net.onnx")
    models.save(folder / "other.onnx", "(float[2,4] x) => (float[2,4] y) { y = Neg(x) }")
    models.save(folder / "third.onnx", "(float[2,4] x) => (float[2,4] y) { y = Abs(x) }")
    models.npz(folder / "in.npz", x=models.X)
    (folder / "names.txt").write_text("cat\ndog\n")
    np.save(folder / "x.npy", models.X)
    models.data_set(folder, 0, [models.X], list(models.ANSWER.values()))
    return folder


def consistent(typed):
    """Add what an option needs, and drop what another rules out."""
    if "base_config" in typed:
        typed = typed | {"base_model": "other.onnx"}
    of_data = {"dataset", "metric", "max_drop", "limit", "batch", "classes", "tokenizer", "preprocessor"}
    dropped = {"baseline"} if "base_model" in typed else set()
    if typed.keys() & {"inputs", "expected"}:
        dropped |= of_data
    elif typed.keys() & of_data:
        typed = typed | {"dataset": "in.npz"}
    if typed.keys() & {"prompt", "prompts", "context"}:
        typed = {"generate": 16} | typed
    dropped |= {"allow_fallback"} if "no_fallback" in typed else set()
    dropped |= {"declare_input", "declare_output"} if typed.get("checks") == "none" else set()
    return {key: value for key, value in typed.items() if key not in dropped}


def spec_of(typed, folder):
    return JobFlags(**consistent(typed)).request(folder).spec


def mixtures():
    random = Random(0)
    for _ in range(100):
        yield PLAIN | {
            key: random.choice(values) for key, values in EXAMPLES.items() if values and random.random() < 0.4
        }


def test_the_examples_cover_the_table_and_the_table_covers_the_job(folder):
    assert EXAMPLES.keys() == TYPED_FLAGS.keys()
    assert {flag.place[0] for flag in FLAGS.values()} | {"reference_between"} == JobSpec.model_fields.keys()
    assert [typed for typed in ONE_BY_ONE if spec_of(typed, folder) == spec_of(PLAIN, folder)] == []


def test_the_repeat_command_asks_for_the_same_job(folder):
    commands = get_command(make_app(["run", "submit"])).commands
    at_defaults = PLAIN | {"image_std": "0.5", "image_mean": "0", "image_scale": "1", "image_order": "rgb"}
    for typed in (*ONE_BY_ONE, at_defaults, *mixtures()):
        spec = spec_of(typed, folder)
        run = Run(id="r", target=spec.targets[0], state="queued")
        job = Job(id="j", state="queued", name=spec.model_name, created_at=datetime.now(UTC), spec=spec, runs=[run])
        _, command, *words = shlex.split(reproduce(job, run))
        parsed = commands[command].make_context("normcheck", words).params
        again = {key: value for key, value in parsed.items() if key in TYPED_FLAGS and value not in (None, ())}
        kept = {key: typed[key] for key in typed.keys() - {"branch", "commit", "label", "priority", "queue_timeout"}}
        filed = {"branch": "repeat", "commit": "repeat"} if command == "submit" else {}
        assert JobFlags(**again).request(folder).spec == spec_of(kept | filed, folder), words


def test_a_job_file_asks_for_the_same_job(folder):
    for typed in (*ONE_BY_ONE, *mixtures()):
        (folder / "job.yaml").write_text(json.dumps(consistent(typed)))
        assert [job.spec for job in read_job_file(folder / "job.yaml", {})] == [spec_of(typed, folder)]


def test_the_form_asks_for_the_same_job(folder, tmp_path):
    def part(key, value):
        if key in FILE_FLAGS and value != "Theirs":
            return UploadFile(io.BytesIO((folder / value.rpartition("=")[2]).read_bytes()), filename=value)
        return str(value)

    with closing(Service.open(Settings(data_dir=tmp_path))) as service:
        for typed in map(consistent, ONE_BY_ONE):
            if ["test_data_set_0"] in typed.values():  # a folder cannot be uploaded
                continue
            items = [(key, one) for key, value in typed.items() for one in (value if FLAGS[key].many else [value])]
            spec = spec_from_form(FormData([(key, part(key, one)) for key, one in items]), service)
            # The form leaves the name to its default, and keeps NAME= in a library's file name.
            as_typed = spec.model_copy(update={"name": spec.model_name}).model_dump_json().replace("Mine=", "")
            assert as_typed == spec_of(typed, folder).model_dump_json()


def test_a_job_lists_every_file_that_it_names(folder):
    for typed in mixtures():
        spec = spec_of(typed, folder)
        assert len(spec.files()) == spec.model_dump_json().count('"sha256"')
