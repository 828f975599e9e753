import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from normcheck_cli.main import make_app
from support import digits, models
from support.running import NORMCHECK, cli, eventually, is_gone, pids_in, strict_json
from support.servers import Process, free_port


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


@pytest.fixture(params=["run", "submit"])
def either(request):
    """The two commands must not differ."""
    environment = {"NORMCHECK_URL": request.getfixturevalue("embedded").url} if request.param == "submit" else {}
    return lambda *arguments: cli(request.param, *arguments, "--time", 0, "--no-diagnose", **environment)


def test_failures_come_first_in_plain_text(either, model, tmp_path):
    targets = ["onnxruntime:cpu", "onnx:cpu,index=9", "faulty:cpu,fault=nan"]
    flags = [flag for target in targets for flag in ("--target", target)]
    done = either(model, *flags, "--name", "[red]net[/]", "--queue-timeout", 0, "--json", tmp_path / "out/job.json")
    assert done.returncode == 1
    lines = done.stdout.splitlines()
    assert lines[0] == "[red]net[/] against onnxruntime:cpu,optimize=false"
    rows = [line.split()[:2] for line in lines[2:5]]
    assert rows == [[targets[2], "mismatch"], [targets[1], "unavailable"], [targets[0], "pass"]]
    assert "z[1, 3]" in done.stdout
    assert (lines[-1], "\x1b" in done.stdout + done.stderr) == ("verdict: fail", False)
    job = strict_json((tmp_path / "out/job.json").read_text())
    assert (job["state"], job["verdict"], [run["target"] for run in job["runs"]]) == ("finished", "fail", targets)


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--target", "onnxruntime:cpu"], 0, "verdict: pass"),
        (["--target", "onnxruntime:cpu", "--checks", "none"], 0, "verdict: measured"),
        (["--target", "faulty:cpu,fault=segfault"], 1, "address 0"),
        (["--target", "onnxruntime:cpu,optimize=false"], 3, "verdict: inconclusive"),
        (["--target", "opnvino:cpu"], 2, "mean 'openvino:cpu'"),
        (["--target", "onnx:cpu", "--shape", "x=3x3"], 2, "float32[2,4]"),
        (["--target", "onnx:cpu", "--json", "/"], 2, "cannot write /"),
    ],
)
def test_exit_codes(flags, code, words, either, model):
    done = either(model, *flags)
    assert done.returncode == code
    assert words in (done.stderr if code == 2 else done.stdout)
    assert code != 2 or (len(done.stderr.splitlines()), done.stdout) == (1, "")


def commands_under(command, *path):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands_under(inner, *path, name)


def test_help_shows_no_types():
    app = make_app()
    for path in commands_under(get_command(app)):
        shown = CliRunner().invoke(app, [*path, "--help"]).stdout
        assert ("--help" in shown, re.findall(r"<\S+>|<\w+ range>", shown)) == (True, []), path


def test_piped_help_has_each_flag_under_its_heading():
    sections = dict(re.findall(r"^(\w[\w ]+):\n(.*?)(?:\n\n|\Z)", cli("run", "--help").stdout, re.M | re.S))
    flags = {heading: re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M) for heading, text in sections.items()}
    assert flags["Options"] == ["--help"]
    assert {"--json", "--junit"} <= set(flags["Reports"])
    assert "--linf [OUTPUT=]LIMIT" in sections["Rule"]


@pytest.mark.parametrize(
    "locale",
    [
        {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
        {"LC_ALL": "POSIX"},
        {"PYTHONIOENCODING": "ascii"},
    ],
)
def test_accents_under_an_ascii_locale(locale, tmp_path):
    models.two_outputs(tmp_path / "modèles/é.onnx")
    text = "models: [{model: modèles/é.onnx, name: café}]\ntarget: onnxruntime:cpu\ntime: 0\nlabel: où=là\n"
    (tmp_path / "tâche.yaml").write_text(text, encoding="utf-8")
    shown = cli("run", "-f", "tâche.yaml", "--only", "café", "--markdown", "résumé.md", cwd=tmp_path, **locale)
    assert (shown.returncode, shown.stdout.split()[0]) == (0, "caf\\xe9" if "PYTHONIOENCODING" in locale else "café")
    assert "café" in (tmp_path / "résumé.md").read_text(encoding="utf-8")
    [job] = strict_json(cli("run", "-f", "tâche.yaml", "--json", "-", cwd=tmp_path, **locale).stdout)["jobs"]
    assert (job["name"], job["labels"], job["spec"]["model"]["filename"]) == ("café", {"où": "là"}, "é.onnx")


@pytest.mark.parametrize(
    ("name", "redirection", "code"),
    [
        ("m.onnx", ">&-", 0),
        ("m.onnx", "2>&-", 0),
        ("m.onnx", ">/dev/full", 3),
        ("m.onnx", "--junit - >/dev/full 2>&1", 3),
        ("absent.onnx", "2>&1 | true", 2),
        ("absent.onnx", "2>/dev/full", 2),
    ],
)
def test_a_broken_stream_does_not_blame_the_model(name, redirection, code, model):
    command = shlex.join([*NORMCHECK, "run", name, "--target", "onnxruntime:cpu", "--time", "0", "--checks", "none"])
    shell = ["bash", "-o", "pipefail", "-c", f"PYTHONUNBUFFERED= {command} {redirection}"]
    assert subprocess.run(shell, cwd=model.parent, capture_output=True).returncode == code


def test_the_printed_submit_is_filed_under_neither_the_job_nor_the_checkout(embedded, model, tmp_path):
    job = "models: [{model: m.onnx, name: again}]\ntargets: [onnxruntime:cpu]\ntime: 0.1\nbranch: main\n"
    (tmp_path / "jobs.yaml").write_text(job)
    setting = {"cwd": tmp_path, "NORMCHECK_URL": embedded.url, "GITHUB_ACTIONS": "true", "GITHUB_SHA": "a" * 40}
    summary = cli("submit", "-f", "jobs.yaml", "--baseline", "absent", "--markdown", "-", **setting).stdout
    words = shlex.split(re.search("normcheck (submit .*)", summary)[1])
    [repeat] = strict_json(cli(*words, "--json", "-", **setting).stdout)["jobs"]
    assert (repeat["branch"], repeat["commit"]) == ("repeat", "repeat")


def test_a_terminal_gets_colour_and_progress(model):
    leader, follower = pty.openpty()
    command = [*NORMCHECK, "run", model, "--target", "onnxruntime:cpu", "--time", "0"]
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    process = subprocess.Popen(command, stdout=follower, stderr=follower, env=environment)
    os.close(follower)
    shown = b""
    with suppress(OSError), os.fdopen(leader, "rb", 0) as terminal:
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert b"\x1b[32monnxruntime:cpu" in shown
    assert re.search(b"onnxruntime:cpu[^ ]*: [a-z]+ing", shown)


def test_submit_uploads_only_what_the_service_lacks(embedded, tmp_path):
    models.with_external_data(tmp_path / "m.onnx", "only/here.bin")

    def blobs_after_submit():
        flags = ["--target", "onnxruntime:cpu", "--time", 0, "--json", "-"]
        job = strict_json(cli("submit", tmp_path / "m.onnx", *flags, NORMCHECK_URL=embedded.url).stdout)
        assert job["verdict"] == "pass"
        return {path: path.stat().st_mtime_ns for path in embedded.folder.glob("data/blobs/*/*")}

    assert blobs_after_submit() == blobs_after_submit()


def test_a_data_set_is_uploaded_once_and_gates_a_model_against_its_baseline(embedded, tmp_path):
    digits.class_folders(tmp_path / "val")
    weights = digits.weights()
    weights["b3"][7] -= 100

    def submitted(model, *more):
        flags = ["--target", "onnxruntime:cpu", "--dataset", tmp_path / "val", "--name", "digits", "--time", 0.1]
        job = strict_json(cli("submit", model, *flags, *more, "--json", "-", NORMCHECK_URL=embedded.url).stdout)
        [blob] = embedded.folder.glob(f"data/blobs/*/{job['spec']['dataset']['sha256']}")
        return job["runs"][0], (blob, blob.stat().st_mtime_ns)

    base, stored = submitted(digits.model(tmp_path / "a.onnx"), "--branch", "main", "--commit", "a")
    worse, stored_again = submitted(digits.model(tmp_path / "b.onnx", 1, weights), "--baseline", "main")
    assert (base["outcome"], worse["outcome"], stored_again) == ("pass", "mismatch", stored)
    [top1] = worse["metrics"]
    assert (top1["reference"], top1["samples"]) == (base["metrics"][0]["value"], 540)
    assert top1["classes"][0]["name"] == "7"


def test_interrupting_submit_cancels_the_job(embedded, model, pid_dir, tmp_path):
    command = [*NORMCHECK, "submit", model, "--target", "faulty:cpu,fault=hangs"]
    submit = Process(command, tmp_path / "log", env=os.environ | {"NORMCHECK_URL": embedded.url})
    [child] = eventually(lambda: pids_in(pid_dir))
    assert submit.stop() not in (0, 1)
    eventually(lambda: is_gone(child), 20)


def test_no_service_is_no_verdict(model):
    done = cli("submit", model, "--target", "onnx:cpu", NORMCHECK_URL=f"http://me:secret@127.0.0.1:{free_port()}")
    assert done.returncode == 3
    assert "NORMCHECK_URL" in done.stderr
    assert "secret" not in done.stderr


def test_devices(tmp_path):
    done = cli("devices", "--json", tmp_path / "devices.json")
    devices = {device["target"]: device for device in strict_json((tmp_path / "devices.json").read_text())["devices"]}
    assert (devices["openvino:cpu"]["id"], devices["openvino:cpu"]["available"]) == ("cpu", True)
    assert all(device["available"] or device["reason"] in done.stdout for device in devices.values())


@pytest.mark.parametrize(
    ("arguments", "environment", "code", "words"),
    [
        (["serve"], {"NORMCHECK_DATABASE_URL": "mysql://x"}, 2, "postgresql://"),
        (["serve"], {"NORMCHECK_DATABASE_URL": "postgresql://me:secret@127.0.0.1:PORT/x"}, 3, "does not answer"),
        (["serve"], {"NORMCHECK_LEASE_SECONDS": "soon"}, 2, "NORMCHECK_LEASE_SECONDS"),
        (["worker"], {}, 2, "NORMCHECK_BROKER_URL"),
    ],
)
def test_wrong_settings(arguments, environment, code, words, tmp_path):
    environment = {name: value.replace(":PORT", f":{free_port()}") for name, value in environment.items()}
    port = ["--port", 0] if arguments[0] == "serve" else []
    done = cli(*arguments, *port, NORMCHECK_DATA_DIR=str(tmp_path), **environment)
    assert (done.returncode, len(done.stderr.splitlines())) == (code, 1)
    assert words in done.stderr
    assert "secret" not in done.stderr


def test_a_job_file_gives_the_worst_verdict(either, model, tmp_path):
    file = tmp_path / "normcheck.yaml"
    file.write_text("model: m.onnx\ntargets:\n- onnxruntime:cpu\n- target: faulty:cpu,fault=wrong_last\n  linf: 1e-3\n")
    done = either("-f", file, "--json", "-")
    batch = strict_json(done.stdout)
    assert (done.returncode, batch["verdict"], [job["verdict"] for job in batch["jobs"]]) == (
        1,
        "fail",
        ["pass", "fail"],
    )
    assert either("-f", file, "--linf", 1).returncode == 0


def test_an_old_verdict_does_not_outlive_a_failed_command(tmp_path):
    (tmp_path / "job.json").write_text('{"verdict": "pass"}')
    assert cli("run", tmp_path / "absent.onnx", "--target", "onnx:cpu", "--json", tmp_path / "job.json").returncode == 2
    assert not (tmp_path / "job.json").exists()


def test_a_reader_that_leaves_early_does_not_change_the_exit_code(model):
    process = subprocess.Popen(
        [*NORMCHECK, "run", model, "--target", "onnxruntime:cpu", "--time", "0"], stdout=subprocess.PIPE
    )
    process.stdout.close()
    assert process.wait() == 0
