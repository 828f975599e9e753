"""`run` with no target."""

import sys

import pytest

from normcheck import InputError
from normcheck.execute import devices
from normcheck.plan.flags import JobFlags
from normcheck.schema.fleet import Device
from normcheck_cli import devices as choice
from support import models
from support.running import cli, strict_json
from support.servers import free_port


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """The default targets on a machine that has the given devices. They are by target, with each one's fields."""
    models.two_outputs(tmp_path / "m.onnx")
    models.npz(tmp_path / "in.npz", x=models.X)
    models.npz(tmp_path / "out.npz", **models.ANSWER)
    monkeypatch.setenv("NORMCHECK_ENV_OTHER", sys.executable)
    monkeypatch.setattr(choice, "_real_targets", devices.real_targets)

    def choose(machine, **flags):
        def probe(targets, supervision):
            return [
                Device(**{"target": str(target), "kind": "gpu", "available": True, "runtime_version": "1"} | fields)
                for target in targets
                for fields in machine.get(str(target), [])
            ]

        monkeypatch.setattr(devices, "_probe", probe)
        return JobFlags(model="m.onnx", **flags).request(tmp_path, choice.default_targets).spec.targets

    return choose


def test_each_real_device_counts_once_for_each_runtime_that_reads_the_model(chosen):
    machine = {
        "onnxruntime:cuda": [{}, {"index": 1}],
        "onnxruntime:cuda,env=other": [{}],
        "onnxruntime:webgpu": [{"software": True}, {"index": 1}],
        "openvino:npu": [{"available": False}],
        "onnx:cpu": [{}],
        "litert:cpu": [{}],
        "opencv:cpu": [{"target": "opencv:cpu,backend=halide"}, {}],
        "mnn:cuda": [{"available": False}],
        "mnn:cuda,env=other": [{}],
    }
    assert chosen(machine) == [
        "onnxruntime:cuda",
        "onnxruntime:cuda,index=1",
        "onnxruntime:webgpu,index=1",
        "opencv:cpu",
        "mnn:cuda,env=other",
    ]


def test_the_reference_is_left_out_only_where_it_could_prove_nothing(chosen):
    both = {"onnxruntime:cpu": [{}], "openvino:cpu": [{}]}
    assert chosen(both, reference="openvino:cpu") == ["onnxruntime:cpu"]
    assert chosen(both, reference="openvino:cpu", inputs=["in.npz"], expected=["out.npz"]) == list(both)
    assert chosen(both, reference="openvino:cpu", checks="none") == list(both)
    assert chosen({"openvino:cpu": [{}]}, reference="openvino:cpu") == ["openvino:cpu"]


def test_a_machine_with_no_real_device_is_bad_usage(chosen):
    with pytest.raises(InputError, match="--target"):
        chosen({"onnx:cpu": [{}], "onnxruntime:webgpu": [{"software": True}]})


def test_a_job_file_runs_on_this_machine_and_says_where(tmp_path):
    models.two_outputs(tmp_path / "m.onnx")
    (tmp_path / "jobs.yaml").write_text("models: [m.onnx]\ntime: 0\nchecks: first_run\n")
    # Without the tests' own runtimes, which would count as devices.
    done = cli("run", "-f", tmp_path / "jobs.yaml", "--json", "-", PYTHONPATH="")
    [job] = strict_json(done.stdout)["jobs"]
    targets = [run["target"] for run in job["runs"]]
    assert {"onnxruntime:cpu", "openvino:cpu"} <= set(targets)
    assert (done.returncode, job["spec"]["targets"], "onnx:cpu" in targets) == (0, targets, False)
    assert " ".join(targets) in done.stderr


def test_submit_still_needs_a_target(tmp_path):
    done = cli("submit", models.two_outputs(tmp_path / "m.onnx"), NORMCHECK_URL=f"http://127.0.0.1:{free_port()}")
    assert (done.returncode, "--target" in done.stderr) == (2, True)
