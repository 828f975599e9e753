"""Boards, behind a real sshd."""

import hashlib
import json
import os
import pwd
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from normcheck import InputError, Options, verify
from normcheck.execute import devices
from normcheck.execute.pairs import Side, time_pair
from normcheck.expect import expect
from normcheck.sandbox import machine
from normcheck.sandbox.board_names import board_named
from normcheck.sandbox.boards import link
from normcheck.sandbox.boards.frames import Kind
from normcheck.sandbox.boards.link import Link
from normcheck.sandbox.boards.store import Store
from normcheck.sandbox.boards.transport import BoardProcess, BoardTransport
from normcheck.sandbox.device import OwnDevice, taking_turns
from normcheck.sandbox.host import this_host
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import Child, ReusedChildren, RunError, Supervision
from normcheck.schema.targets import Target
from normcheck_api.history import Series
from support import models
from support.boards import CLOCK, TEMPERATURE, all_end, arm_python, script, signal_all
from support.running import cli, eventually, is_gone, pids_in, plan_of, run_one

PI = "onnxruntime:cpu,board=pi"


@pytest.fixture
def model(tmp_path):
    return models.two_outputs(tmp_path / "m.onnx")


@pytest.fixture
def calls(monkeypatch):
    """Each call to an agent, as its name and arguments."""
    made, send = [], Link.send

    def note(self, kind, content=b""):
        made.extend([json.loads(content)] if kind == Kind.CALL else [])
        send(self, kind, content)

    monkeypatch.setattr(Link, "send", note)
    return made


def limit_inference(monkeypatch, seconds):
    """A time limit that a slow start on a busy machine does not use up."""
    ask = Child.ask

    def limited(child, do, *arguments, **more):
        child._seconds_left = seconds if do == "infer" else child._seconds_left
        return ask(child, do, *arguments, **more)

    monkeypatch.setattr(Child, "ask", limited)


def product(path, seed=0):
    """A model whose weights are a file of 640 KiB, and whose tensors are too large for a message."""
    weights = {"w": np.random.default_rng(seed).normal(size=(400, 400)).astype(np.float32)}
    text = "(float[64,400] x) => (float[64,400] y) { inner = MatMul(x, w) \n y = Relu(inner) }"
    return models.save(path, text, weights, save_as_external_data=True, location="w $(id).bin")


def sent(calls):
    names = [call["name"].partition("/")[2] for call in calls if call["do"] == "add"]
    calls.clear()
    return [name for name in names if name != "code.zip"]


def test_only_the_target_runs_there_and_its_files_go_once(board, calls, tmp_path, monkeypatch):
    started, start = [], BoardTransport.start
    monkeypatch.setattr(BoardTransport, "start", lambda self, how: started.append(str(how.target)) or start(self, how))
    model = product(tmp_path / "it's `a` net; é.onnx")
    run = run_one(model, PI, time=0.05)
    assert (run.outcome, started) == ("pass", [PI]), run.message
    assert (run.environment.board, run.environment.software_device, run.latency.p50_ms > 0) == ("pi", False, True)
    assert sent(calls) == [model.name, "w $(id).bin"]
    assert run_one(model, PI).outcome == "pass"
    assert sent(calls) == []
    # Another graph on the same weights, which a power cut has damaged meanwhile.
    [weights] = (path for path in (board.cache / "files").iterdir() if path.stat().st_size == 640_000)
    weights.write_bytes(bytes(640_000))
    assert run_one(model, PI, outputs=["inner"]).outcome == "pass"
    assert "w $(id).bin" in sent(calls)
    assert list((board.cache / "runs").iterdir()) == []


def test_the_cache_stays_within_its_bound(board, calls, tmp_path):
    def size_after(seed, megabytes):
        board.name(pi=f"?cache={tmp_path}/small%20one&cache_mb={megabytes}")
        assert run_one(product(tmp_path / str(seed) / "m.onnx", seed), PI, checks=[]).outcome == "measured"
        return sum(path.stat().st_size for path in (tmp_path / "small one").rglob("*") if path.is_file())

    assert 640_000 < size_after(0, 1) <= 2**20
    assert 640_000 < size_after(1, 1) <= 2**20
    assert size_after(1, 0) == 0


def test_the_cache_removes_only_its_own_files(tmp_path):
    theirs = [tmp_path / "runs/train/best.pt", tmp_path / "files/notes.txt"]
    for path in theirs:
        path.parent.mkdir(parents=True)
        path.write_text("precious")
    store = Store(tmp_path, 0, lambda: None)
    assert store.take("me", print) is None
    store.add(hashlib.sha256(b"x").hexdigest(), 1, [b"x"], store.scratch / "m.onnx", link=True)
    os.close(store.lock)
    assert all(path.exists() for path in theirs)


def test_an_emulated_arm_board_is_recorded_as_what_it_is(board, tmp_path, monkeypatch):
    python = arm_python(tmp_path)
    board.name(pi=str(python))
    job = verify(product(tmp_path / "m.onnx"), PI, options=Options(time=0.01, allow_software=True))
    [run], seen = job.runs, job.runs[0].environment
    assert run.outcome == "pass", run.message
    assert (seen.software_device, seen.temperature_c, seen.clock_mhz) == (True, TEMPERATURE, CLOCK)
    assert (seen.host.os.endswith("aarch64"), "qemu" in seen.device_name) == (True, True)
    assert this_host().cpu not in seen.model_dump_json()
    assert "aarch64" in Series.of(job.spec, Target.parse(PI), seen).hardware

    monkeypatch.setenv("NORMCHECK_ENV_ARM", str(python))
    session = Session(Target.parse("onnxruntime:cpu,env=arm"), Supervision())
    with pytest.raises(RunError, match="--allow-software") as refusal, session.started():
        pass
    assert (refusal.value.outcome, session.environment.device_name) == ("unavailable", seen.device_name)
    assert (session.processor.is_arm, session.processor.lacks_vnni) == (True, False)


def test_f16_sums_are_allowed_for_by_the_boards_processor(board, tmp_path, supervision):
    # Only its name for the processor differs, which spares an emulator's start.
    (tmp_path / "sitecustomize.py").write_text("import platform; platform.machine = lambda: 'aarch64'")
    board.name(arm=str(script(tmp_path / "python", f'PYTHONPATH={tmp_path} exec python3 "$@"')))
    model = models.save(tmp_path / "m.onnx", "(float16[4,4] x) => (float16[4,4] y) { y = MatMul(x, x) }")

    def narrow_sums(target):
        expectation = expect(plan_of(model, target), "f32", supervision, not_on=Target.parse(target))
        return expectation.simulations["y"].narrow_sums

    assert (narrow_sums("onnxruntime:cpu,board=arm"), narrow_sums(PI)) == (True, machine.is_arm())


def test_the_cores_of_an_arm_board_are_named():
    cores = "".join(f"CPU implementer\t: 0x41\nCPU part\t: {part}\n\n" for part in ("0xd05", "0xd05", "0xd0b", "0xfff"))
    assert (
        machine.processor(f"{cores}Model\t\t: Rock 5B\n") == "Cortex-A55 + Cortex-A76 + Arm core 0x41:0xfff (Rock 5B)"
    )


@pytest.mark.parametrize(
    ("fault", "seconds", "outcome", "word"),
    [
        ("segfault", 60, "crash", "address 0"),
        ("hangs_with_helper", 1.5, "timeout", "waiting for the device"),
        ("greedy", 60, "crash", "400 MiB"),
    ],
)
def test_a_models_failure_on_a_healthy_board_is_the_models(
    board, model, pid_dir, monkeypatch, fault, seconds, outcome, word
):
    monkeypatch.setattr(BoardProcess, "usable_memory", lambda self: 500 * 2**20)
    limit_inference(monkeypatch, seconds)
    run = run_one(model, f"faulty:cpu,board=pi,fault={fault}")
    assert (run.outcome, word in run.message + run.log) == (outcome, True), run.message
    assert all(map(is_gone, pids_in(pid_dir)))


def test_a_wrong_node_on_a_board_is_diagnosed(board, tmp_path):
    text = "(float[2,4] x) => (float[2,4] y) { a = Abs(x) \n b = Neg(a) \n y = Mul(b, big) }"
    model = models.save(tmp_path / "m.onnx", text, {"big": np.float32(1e6)})
    run = run_one(model, "faulty:cpu,board=pi,fault=saturates", diagnose=True)
    assert (run.outcome, run.diagnosis.nodes) == ("mismatch", ["n2"]), run.diagnosis.message


def test_both_sides_of_a_pair_share_a_board(board, model):
    plan = plan_of(model, PI, time=0.01)
    base, candidate = (Side(plan, Target.parse(f"faulty:cpu,board=pi,fault=says_{ms}")) for ms in (10, 20))
    assert time_pair(base, candidate, Supervision()).ratio == pytest.approx(2)


@pytest.mark.parametrize("event", ["hangs", "is unplugged", "loses power", "reboots"])
def test_a_board_that_fails_in_mid_run_is_the_labs_error(board, model, pid_dir, monkeypatch, event):
    limit_inference(monkeypatch, 2 if event == "hangs" else 600)
    board.name(pi="?patience=3")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_one, model, "faulty:cpu,board=pi,fault=hangs_with_helper")
        eventually(lambda: len(pids_in(pid_dir)) == 2)
        everything = board.processes()
        pythons = [one for one in everything if "sshd" not in one.name()]
        try:
            if event in ("loses power", "reboots"):
                board.switch_off(signal.SIGKILL if event == "loses power" else signal.SIGTERM)
            else:
                # Behind a pulled cable the board lives on, and no connection is closed.
                signal_all(set(everything) - set(pythons) if event == "is unplugged" else everything, signal.SIGSTOP)
            run = running.result(60)
            assert (run.outcome, "board 'pi'" in run.message) == ("error", True), run.message
            if event == "is unplugged":
                all_end(pythons)
        finally:
            signal_all(everything, signal.SIGCONT)
    all_end(everything)


def test_a_board_whose_disk_hangs_is_given_up(board, monkeypatch):
    modules = dict(link._modules())
    modules[Store.__module__] += "\nimport time\nStore.lend = Store.release = lambda *_, **__: time.sleep(20)"
    modules["normcheck.sandbox.boards.agent"] += "\n_RELEASE_SECONDS = 0"
    monkeypatch.setattr(link, "_modules", lambda: modules)
    board.name(pi="?patience=2")
    began = time.monotonic()
    with pytest.raises(RunError, match="board 'pi'") as loss, Child(Target.parse(PI), Supervision()):
        pass
    assert (loss.value.outcome, time.monotonic() - began < 20) == ("error", True)
    all_end(board.processes())


def test_what_a_killed_agent_leaves_is_ended_by_the_next(board, tmp_path):
    board.name(pi=str(script(tmp_path / "python", 'case $1 in -*) exec python3 "$@"; esac; sleep 30')))
    with Child(Target.parse(PI), Supervision()):
        sleeper = eventually(lambda: next((one for one in board.processes() if one.name() == "sleep"), None))
        sleeper.parent().parent().kill()
    with Child(Target.parse(PI), Supervision(timeout=5)):
        all_end([sleeper])


def test_a_short_silence_does_not_count_against_the_time_limit(board, model, pid_dir, monkeypatch):
    limit_inference(monkeypatch, 4)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_one, model, "faulty:cpu,board=pi,fault=gated")
        eventually(lambda: pids_in(pid_dir))
        signal_all(everything := board.processes(), signal.SIGSTOP)
        time.sleep(4.5)
        (pid_dir / "go").touch()
        signal_all(everything, signal.SIGCONT)
        assert running.result(60).outcome == "pass"


def test_a_board_that_fails_in_a_later_step_spoils_the_run_but_not_the_next(board, model, monkeypatch):
    from normcheck import diagnosis

    def switched_off_first(*arguments):
        board.switch_off()
        diagnose(*arguments)
        board.switch_on()

    diagnose = diagnosis.add_diagnosis
    monkeypatch.setattr(diagnosis, "add_diagnosis", switched_off_first)
    runs = verify(model, ["faulty:cpu,board=pi,fault=segfault", PI], options=Options(time=0)).runs
    assert [(run.outcome, run.diagnosis) for run in runs] == [("error", None), ("pass", None)]


def test_a_board_serves_one_owner_at_a_time(board):
    target, told = Target.parse(PI), []
    with Session(target, Supervision()).started():
        other = Session(target, Supervision(timeout=0.5, progress=told.append))
        with pytest.raises(RunError, match=f"process {os.getpid()}") as refusal, other.started():
            pass
    assert (refusal.value.outcome, "waiting" in told[0]) == ("error", True)
    with Session(target, Supervision()).started() as session:
        assert session.environment.runtime_version


def test_a_kept_child_leaves_the_board_to_others_between_its_sessions(board):
    target = Target.parse(PI)
    with ReusedChildren() as reuse:
        kept, other = Supervision(timeout=0, reuse=reuse), Supervision()
        with Session(target, replace(kept, timeout=60)).started():
            before = {process.pid for process in board.processes()}
        with Session(target, other).started(), pytest.raises(RunError, match="in use"), Session(target, kept).started():
            pass
        with Session(target, replace(kept, timeout=60)).started():
            assert before <= {process.pid for process in board.processes()}
            with pytest.raises(RunError, match="in use"), Session(target, replace(other, timeout=0)).started():
                pass


def test_a_kept_child_is_ended_when_a_file_was_cancelled_on_its_way(board):
    target, cancel = Target.parse(PI), threading.Event()
    with ReusedChildren() as reuse:
        with Session(target, Supervision(cancel=cancel, reuse=reuse)).started() as session:
            processes = board.processes()
            cancel.set()
            with pytest.raises(RunError, match="cancelled"):
                session.infer({"x": np.ones(2**20, np.float32)})  # a small one goes within its request
        assert all_end(processes)


def test_a_run_that_waits_for_its_board_lets_the_host_time(board, model, pid_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMCHECK_LOCK_DIR", str(tmp_path))
    plan, target = plan_of(model, PI), Target.parse("faulty:cpu,board=pi,fault=gated")
    inputs, cancel = plan.first_sample().inputs, threading.Event()

    def on_the_board():
        device = OwnDevice("pi.cpu", lambda one: True)
        with taking_turns(cancel, device) as held, Session(target, held).started() as session:
            session.open(plan.model.setup(target, inputs))
            session.time(inputs, 0.01)
            return session.latency.p50_ms

    def time_here():
        with taking_turns(cancel) as held, held.turns.alone():
            return True

    with ThreadPoolExecutor() as pool:
        try:
            running = pool.submit(on_the_board)
            eventually(lambda: pids_in(pid_dir))
            assert pool.submit(time_here).result(30)
            (pid_dir / "go").touch()
            assert running.result(30) > 0
        finally:
            cancel.set()


def test_devices_lists_what_each_board_has_and_the_users_configuration_counts(board, tmp_path, monkeypatch):
    monkeypatch.setenv("NORMCHECK_BOARD_PI", "ssh://Bench/~/venv/bin/python")
    monkeypatch.setattr(devices, "known_targets", lambda: [Target("openvino", "cpu"), Target("onnxruntime", "cpu")])
    found = devices.probe_board("pi")
    assert [(one.target, one.id) for one in found] == [(PI, "pi.cpu")]
    board.name(pi=f"/no/python;touch%20{tmp_path}/ran")
    [absent] = devices.probe_board("pi")
    assert (absent.available, "/no/python" in absent.reason, (tmp_path / "ran").exists()) == (False, True, False)


def test_an_adapters_variables_are_set_on_the_board_and_no_others(board, model, tmp_path, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "1")
    board.name(pi=str(script(tmp_path / "python", f'env >> {tmp_path}/seen; python3 "$@"')))
    run = run_one(model, "opencv:cpu,board=pi", checks=[])
    assert (run.outcome, "cv2" in run.message) == ("unavailable", True)
    seen = (tmp_path / "seen").read_text()
    assert ("OPENCV_OPENCL_RUNTIME=disabled" in seen, "ONLY_HERE" in seen) == (True, False)


def test_a_boards_python_may_be_a_script_that_sets_its_home_and_changes_folder(board, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('not the real one')")
    # A Python that finds its library only through the variable, as one from a vendor's SDK does.
    check = "import os, sys; sys.flags.ignore_environment and sys.exit('no PYTHONHOME')"
    lines = [f'case $1 in -*) python3 $1 -c "{check}" || exit; esac', f"cd {tmp_path}", 'exec python3 "$@"']
    board.name(pi=str(script(tmp_path / "python", "\n".join(lines))))
    monkeypatch.setenv("NORMCHECK_ENV_SDK", str(script(tmp_path / "sdk", f'cd /; exec {sys.executable} "$@"')))
    for target in (PI, "onnxruntime:cpu,env=sdk"):
        run = run_one(product(tmp_path / "m.onnx"), target, checks=[], time=0.01)
        assert run.outcome == "measured", run.message


def test_a_login_banner_is_not_why_a_board_was_lost(board, tmp_path):
    board.name(pi=str(script(tmp_path / "python", 'printf Welcome; echo Welcome >&2; exec python3 "$@"')))
    with Child(Target.parse(PI), Supervision()) as child:
        signal_all(board.processes(), signal.SIGKILL)
        with pytest.raises(RunError) as loss:
            child.ask("installed", "starting", modules=[])
    assert (loss.value.outcome, "Welcome" in loss.value.message) == ("error", False)


def test_the_configuration_under_home_counts_if_the_account_has_none(board, tmp_path, monkeypatch):
    monkeypatch.delenv("NORMCHECK_SSH_CONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_dir=str(tmp_path / "account")))

    def is_used(home, mode):
        (home / ".ssh").mkdir(parents=True, exist_ok=True)
        (home / ".ssh/config").touch()
        (home / ".ssh/config").chmod(mode)
        return str(tmp_path / ".ssh/config") in board_named("pi").command()

    assert not is_used(tmp_path, 0o666)
    assert is_used(tmp_path, 0o644)
    assert not is_used(tmp_path / "account", 0o644)


def test_an_address_keeps_a_domains_user_and_a_plus(board, monkeypatch):
    monkeypatch.setenv("NORMCHECK_BOARD_PI", r"ssh://LAB\ci+pi@pi?cache=/mnt/c++")
    assert (board_named("pi").user, board_named("pi").cache) == (r"LAB\ci+pi", "/mnt/c++")


def test_an_unknown_host_key_is_refused_whatever_the_configuration_says(board, model, tmp_path):
    lax = tmp_path / "config"
    lax.write_text(f"StrictHostKeyChecking no\nUserKnownHostsFile {tmp_path}/none\n{board.config.read_text()}")
    done = cli("run", model, "--target", PI, "--json", "-", NORMCHECK_SSH_CONFIG=str(lax))
    [run] = json.loads(done.stdout)["runs"]
    assert (done.returncode, run["outcome"], "Host key" in run["message"]) == (3, "unavailable", True)
    assert run["environment"]["host"]["cpu"] != this_host().cpu


@pytest.mark.parametrize(
    ("url", "word"),
    [
        ("", "NORMCHECK_BOARD_PI"),
        ("adb://emulator-5554", "adb is not supported"),
        ("pi.local", "ssh://"),
        ("ssh://me:hunter2@pi", "password"),
        ("ssh://-oProxyCommand=id", "host"),
        ("ssh://-l@pi", "user"),
        ("ssh://pi:99999", "port"),
        ("ssh://[::1", "IPv6"),
        ("ssh://pi?cache_gb=1", "cache_mb"),
        ("ssh://pi?patience=0", "patience"),
    ],
)
def test_a_bad_address_is_bad_input(url, word, model, monkeypatch):
    monkeypatch.setenv("NORMCHECK_BOARD_PI", url)
    with pytest.raises(InputError, match=word) as refusal:
        verify(model, PI)
    assert "hunter2" not in str(refusal.value)


def test_a_job_names_a_board_and_never_its_address():
    assert str(Target.parse("onnxruntime:cpu,board=Rock-5")) == "onnxruntime:cpu,board=rock_5"
    for keys in ("board=ssh://pi", "board=pi,env=old"):
        with pytest.raises(InputError):
            Target.parse(f"onnxruntime:cpu,{keys}")
