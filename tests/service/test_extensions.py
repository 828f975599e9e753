"""Other environments, native code and model URLs, on the service."""

import subprocess
import sys
import sysconfig
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from normcheck import InputError
from normcheck.plan.fetch import Url
from normcheck_api.routes.form import fetch_model
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from support import models
from support.running import cli, run_one, strict_json
from support.servers import free_port


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


@pytest.fixture
def other_python(tmp_path):
    """An environment with nothing but numpy and an ONNX Runtime that calls itself version 0.1."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    for name in ("numpy", "numpy.libs", "onnxruntime"):
        (packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    (packages / "old.pth").write_text("import onnxruntime; onnxruntime.__version__ = '0.1'; print('hello')\n")
    return tmp_path / "env"


def test_an_environment_needs_only_numpy_and_its_runtime(model, other_python, monkeypatch):
    with pytest.raises(InputError, match="NORMCHECK_ENV_OLD_ONE"):
        run_one(model, "onnxruntime:cpu,env=old-one")
    monkeypatch.setenv("NORMCHECK_ENV_OLD_ONE", str(other_python))
    run = run_one(model, "faulty:cpu,env=Old-One", reference="onnxruntime:cpu")
    assert (run.outcome, run.environment.runtime_version) == ("pass", "0.1")
    assert run.environment.reference_version != "0.1"
    assert run_one(model, "openvino:cpu,env=old_one").outcome == "unavailable"


def test_each_side_of_a_comparison_runs_in_its_own_environment(model, other_python):
    sides = ["--target", "onnxruntime:cpu", "--base-target", "onnxruntime:cpu,env=old"]
    budget = ["--time", 0.02, "--compare-time", 0.1]
    done = cli("compare", model, *sides, *budget, "--json", "-", NORMCHECK_ENV_OLD=str(other_python))
    [run] = strict_json(done.stdout)["runs"]
    assert run["comparison"]["base_runtime_version"] == "0.1"
    assert run["environment"]["runtime_version"] != "0.1"


def test_a_worker_offers_what_its_operator_set_up(lab, model, other_python, tmp_path):
    library = tmp_path / "Mine.so"
    library.write_bytes(b"made for no runtime")
    plain = lab.start_worker("--device", "cpu", "--custom-op", f"Theirs={library}", NORMCHECK_ENV_OLD=str(other_python))
    runs = lab.finished(lab.submit(model, "onnxruntime:cpu,env=old", "onnxruntime:cpu", custom_op="Theirs"))["runs"]
    assert [(run["outcome"], run["environment"]["runtime_version"] == "0.1") for run in runs] == [
        ("pass", True),
        ("pass", False),
    ]
    for target, fields in (("openvino:cpu,env=old", {}), ("onnx:cpu", {"custom_op": "Other"})):
        [run] = lab.submit(model, target, **fields)["runs"]
        assert (run["state"], target in run["message"]) == ("queued", True)

    refused = cli("submit", model, "--target", "onnx:cpu", "--custom-op", f"Mine={library}", NORMCHECK_URL=lab.url)
    assert (refused.returncode, "--allow-uploaded-code" in refused.stderr, "'Theirs'" in refused.stderr) == (
        2,
        True,
        True,
    )
    lab.start_worker("--device", "cpu", "--allow-uploaded-code")
    [run] = lab.finished(lab.submit(model, "onnxruntime:cpu", custom_op=library))["runs"]
    assert run["outcome"] == "pass"
    assert run["id"] not in plain.log.read_text()


def test_the_service_fetches_only_from_listed_hosts(embedded, web, model):
    unlisted = web.url.replace("127.0.0.1", "localhost")
    web.pages.update({"/m.onnx": model.read_bytes(), "/away.onnx": f"{unlisted}/m.onnx"})
    for url in (f"{unlisted}/m.onnx", f"{web.url}/away.onnx"):
        assert "NORMCHECK_FETCH_HOSTS" in embedded.post(url, "onnx:cpu").json()["detail"]
    assert web.answers == [302]
    assert embedded.post(f"{web.url}/m.onnx", "onnx:cpu", sha256="0" * 64).status_code == 422
    job = embedded.finished(embedded.submit(f"{web.url}/m.onnx?token=secret", "onnxruntime:cpu"))
    assert (job["name"], job["verdict"], "secret" in str(job)) == ("m.onnx", "pass", False)


def test_a_form_names_a_tensor_in_its_file_name(embedded, model, tmp_path):
    files = [tmp_path / f"{name}=file.txt" for name in "xzy"]
    for path, array in zip(files, (models.X, models.ANSWER["z"], models.ANSWER["y"]), strict=True):
        np.savetxt(path, array)
    assert (
        embedded.finished(embedded.submit(model, "onnxruntime:cpu", inputs=files[0], expected=files[1:]))["verdict"]
        == "pass"
    )


def test_a_listed_port_allows_no_other(web, model, tmp_path):
    web.pages.update({"/m.onnx": model.read_bytes(), "/away.onnx": f"http://127.0.0.1:{free_port()}/m.onnx"})
    with closing(Service.open(Settings(data_dir=tmp_path, fetch_hosts=web.url.removeprefix("http://")))) as service:
        assert fetch_model(service, Url(f"{web.url}/m.onnx"), None, None, [])[0].filename == "m.onnx"
        with pytest.raises(InputError, match="NORMCHECK_FETCH_HOSTS"):
            fetch_model(service, Url(f"{web.url}/away.onnx"), None, None, [])


def test_file_names_are_never_paths(embedded, model, tmp_path):
    np.save(tmp_path / "x.npy", models.X)
    files = {
        "model": (f"{tmp_path}/out/m.onnx", model.read_bytes()),
        "inputs": ("../" * 20 + f"{tmp_path}/out/x.npy", (tmp_path / "x.npy").read_bytes()),
        "external_data": (f"{tmp_path}/out/w.bin", b"unused"),
    }
    (tmp_path / "out").mkdir()
    posted = embedded.http.post("/jobs", files=files, data={"target": "onnxruntime:cpu", "time": 0})
    assert embedded.finished(posted.json())["verdict"] == "pass"
    assert not list((tmp_path / "out").iterdir())
