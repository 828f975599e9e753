"""A real export on a real service: from PyTorch through ONNX to OpenVINO's IR."""

import json

import pytest

from support.running import cli
from support.servers import Lab

# Python runs this as the API starts. It notes each import of torch, and each class or function that a pickle asks for.
WATCH = """
import pathlib, sys
seen = pathlib.Path(__file__).with_name("seen")
seen.write_text("")
def note(event, arguments):
    if event == "pickle.find_class" or (event == "import" and arguments[0].partition(".")[0] == "torch"):
        seen.write_text(f"{event} {arguments[0]}")
sys.addaudithook(note)
"""


@pytest.fixture
def exported(tmp_path):
    """`net.pt2`, and two ways from it to an IR. On the wrong one, the ONNX model has another slope."""
    torch = pytest.importorskip("torch")
    import openvino

    torch.manual_seed(0)
    net, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LeakyReLU(0.1)).eval(), torch.randn(4, 8)
    torch.export.save(torch.export.export(net, (x,)), tmp_path / "net.pt2")
    torch.save((x,), tmp_path / "x.pt")
    torch.save(net(x), tmp_path / "y.pt")
    for name, slope in (("right", 0.1), ("wrong", 0.3)):
        net[1].negative_slope = slope
        torch.onnx.export(net, (x,), tmp_path / f"{name}.onnx", dynamo=False)
        openvino.save_model(openvino.convert_model(tmp_path / f"{name}.onnx"), tmp_path / f"{name}.xml")
    return tmp_path


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_wrong_export_is_put_at_its_step_and_the_api_loads_none_of_it(exported):
    (watch := exported / "watch").mkdir()
    (watch / "sitecustomize.py").write_text(WATCH)
    with Lab(exported) as lab:
        lab.settings["PYTHONPATH"] = str(watch)
        lab.start_redis()
        lab.start_api()
        lab.start_worker("--device", "cpu", "--allow-uploaded-code", PYTHONPATH="")

        chain = ["--reference-model", "wrong.onnx", "--reference-model", "net.pt2", "--inputs", "x.pt"]
        flags = ["--target", "openvino:cpu", "--time", 0, "--json", "job.json"]
        result = cli("submit", "wrong.xml", *chain, *flags, cwd=exported, NORMCHECK_URL=lab.url)
        assert result.returncode == 1, result.stdout + result.stderr
        [run] = json.loads((exported / "job.json").read_text())["runs"]
        steps = [(step["name"], step["passed"]) for step in run["diagnosis"]["steps"]]
        assert steps == [("net.pt2", None), ("wrong.onnx", False), ("wrong.xml", False), ("openvino:cpu", False)]
        assert (run["diagnosis"]["step"], "step: wrong.onnx" in result.stdout) == ("wrong.onnx", True)
        assert "at fault" in lab.http.get(f"/ui/runs/{run['id']}").text

        # Here the pickled tensors reach the service as they are.
        names = {"config": "right.bin", "inputs": "x.pt", "expected": "y.pt"}
        files = {key: exported / name for key, name in names.items()}
        originals = [exported / "right.onnx", exported / "net.pt2"]
        job = lab.finished(lab.submit(exported / "right.xml", "openvino:cpu", reference_model=originals, **files))
        assert job["verdict"] == "pass", job["runs"][0]["message"]
    assert (watch / "seen").read_text() == ""
