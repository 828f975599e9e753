import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from normcheck.conformance import check_conformance
from normcheck.conformance.report import CaseResult, compare, read_baseline
from normcheck.conformance.suite import Settings, open_suite
from normcheck.errors import InputError
from normcheck.schema.targets import Target
from normcheck_cli.main import make_app
from support.running import NORMCHECK, cli, eventually, is_gone, pids_in, strict_json


@pytest.fixture(scope="module", autouse=True)
def suite():
    with open_suite() as opened:
        yield opened


def conform(target, *operators, baseline=None, **settings):
    return check_conformance(Target.parse(target), operators, Settings(processes=1, **settings), baseline)


def command(*arguments):
    """In this process, which spares an interpreter's start."""
    return CliRunner().invoke(make_app(), ["conformance", *map(str, arguments)], catch_exceptions=False)


def statuses(report):
    return {case.name: case.status for case in report.cases}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """The command's answer for a runtime with no fault, and the file that it wrote."""
    file = tmp_path_factory.mktemp("conformance") / "good.json"
    operators = ["--op", "RELU,constant", "--op", "Dropout", "--op", "SequenceInsert"]
    return command("--target", "faulty:cpu", *operators, "--op", "Slice", "--json", file), file


def edited(file, path, **changes):
    path.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return path


def test_it_counts_by_operator(good):
    done, file = good
    report = strict_json(file.read_text())
    cases = {case["name"]: case for case in report["cases"]}
    assert (done.exit_code, report["verdict"], report["format_version"]) == (0, "pass", 1)
    assert report["operators"]["Dropout"] == {"pass": 8, "mismatch": 0, "unsupported": 0, "crash": 0, "skipped": 4}
    assert ["Dropout", "8", "0", "0", "0", "4"] in [line.split() for line in done.stdout.splitlines()]
    assert cases["test_relu_expanded_ver18"]["operator"] == "Relu"
    assert cases["test_constant"]["status"] == cases["test_training_dropout_zero_ratio"]["status"] == "pass"
    assert "random" in cases["test_training_dropout"]["message"]
    assert "sequence" in cases["test_sequence_insert_at_back"]["message"]
    empty = cases["test_slice_start_out_of_bounds"]
    assert (empty["status"], empty["outcome"]) == ("pass", "inconclusive")


def test_a_wrong_operator_fails_and_a_baseline_lists_it_first(good, tmp_path):
    target = "faulty:cpu,fault=relu_is_identity"
    baseline = edited(good[1], tmp_path / "earlier.json", target=target)
    done = command("--target", target, "--op", "relu", "--op", "abs", "--baseline", baseline)
    assert done.exit_code == 1
    assert done.stdout.index("test_relu") < done.stdout.index("test_abs")
    assert "vanished" not in done.stdout


def test_known_failures_fail_only_without_a_baseline(tmp_path):
    first = conform("faulty:cpu,fault=wrong_last", "Abs")
    # As an editor on Windows would save it.
    (tmp_path / "earlier.json").write_text(first.model_dump_json(indent=1), encoding="utf-8-sig", newline="\r\n")
    second = conform("faulty:cpu,fault=wrong_last,threads=1", "Abs", baseline=tmp_path / "earlier.json", rtol=1e-4)
    assert (first.verdict, second.verdict, statuses(second)) == ("fail", "pass", {"test_abs": "mismatch"})
    assert "--rtol" in second.warnings[0]


def test_a_loose_rule_is_for_floats_only():
    found = statuses(conform("faulty:cpu,fault=cold", "Abs", "NonZero", atol=100))
    assert found == {"test_abs": "pass", "test_nonzero_example": "mismatch"}


def test_sixteen_bits_widen_the_rule(suite):
    case = next(case for case in suite.cases if case.name == "test_abs")
    limits = {name: case.options(name, Settings()).rule.limits_for("y") for name in ("f32", "tf32", "f16", "bf16")}
    assert limits["f32"] == {"rtol": 1e-3, "atol": 1e-5}
    for norm in ("rtol", "atol"):
        assert limits["f32"][norm] < limits["f16"][norm] == limits["tf32"][norm] < limits["bf16"][norm] < 0.05


def test_it_goes_on_after_a_crash():
    report = conform("faulty:cpu,fault=segfault", "Abs", "Det", "Adam")
    assert (report.verdict, report.totals["crash"], report.totals["unsupported"]) == ("fail", 3, 2)
    assert "SIGSEGV" in report.cases[0].message


def test_a_hang_counts_as_a_crash():
    (case,) = conform("faulty:cpu,fault=hangs", "Abs", timeout=1).cases
    assert (case.status, case.outcome) == ("crash", "timeout")


WEARING_OUT = """
import os
from faulty_runtime import Faulty

class Wearing(Faulty):
    loads = 0

    def load(self):
        Wearing.loads += 1
        if Wearing.loads > 1:
            os.abort() if self.fault == "dies" else 1 / 0
        super().load()
"""


@pytest.mark.parametrize(("fault", "first_outcome"), [("dies", "crash"), ("refuses", "unsupported")])
def test_no_case_is_blamed_for_an_earlier_one(fault, first_outcome, tmp_path):
    (tmp_path / "wearing.py").write_text(WEARING_OUT)
    (tmp_path / "wearing-1.dist-info").mkdir()
    (tmp_path / "wearing-1.dist-info/METADATA").write_text("Name: wearing\nVersion: 1\n")
    (tmp_path / "wearing-1.dist-info/entry_points.txt").write_text("[normcheck.runtimes]\nwearing = wearing:Wearing\n")
    arguments = ["--target", f"wearing:cpu,fault={fault}", "--op", "Relu", "--processes", 1, "--json", "-"]
    done = cli("conformance", *arguments, PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]]))
    first, second = strict_json(done.stdout)["cases"]
    assert (done.returncode, first["status"], second["status"]) == (0, "pass", "pass")
    assert second["unconfirmed"].startswith(first_outcome)


@pytest.mark.parametrize(
    ("target", "operator", "status"),
    [("onnxruntime:cpu", "Bernoulli", "skipped"), ("faulty:cpu,fault=elsewhere", "Abs", "unsupported")],
)
def test_nothing_compared_is_no_pass(target, operator, status):
    report = conform(target, operator)
    assert (report.verdict, set(statuses(report).values())) == ("inconclusive", {status})


def test_an_absent_device_ends_the_run():
    done = command("--target", "onnxruntime:cpu,index=7", "--op", "Relu")
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (3, "", 1)
    assert "index=7" in done.stderr


def test_the_order_of_statuses():
    def results(**cases):
        return [CaseResult(name=name, operator="Op", status=status) for name, status in cases.items()]

    changes = compare(
        results(a="pass", b="pass", c="unsupported", d="mismatch", e="crash", f="skipped", g="pass"),
        results(a="skipped", b="unsupported", c="mismatch", d="crash", e="mismatch", f="unsupported", h="crash"),
    )
    groups = (changes.worse, changes.better, changes.new, changes.vanished)
    assert ["".join(change.name for change in group) for group in groups] == ["abcd", "e", "h", "g"]
    assert changes.unchanged == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"target": "openvino:cpu"}, "openvino:cpu"),
        ({"target": "gone:cpu"}, "gone:cpu"),
        ({"format": None}, "report"),
        ({"format_version": 2}, "version 2"),
        ({"cases": [{"name": "test_abs"}]}, "cases.0.operator"),
    ],
)
def test_a_wrong_baseline(good, changes, words, tmp_path):
    with pytest.raises(InputError, match=words):
        read_baseline(edited(good[1], tmp_path / "earlier.json", **changes), Target.parse("faulty:cpu"))


def test_bad_input(good, tmp_path):
    (tmp_path / "cut.json").write_text(good[1].read_text()[:200])
    for words, target, operator, baseline in [
        ("'Softmax'", "faulty:cpu", "sofmax", None),
        ("ONNX", "litert:cpu", "Abs", None),
        ("absent.json", "faulty:cpu", "Abs", tmp_path / "absent.json"),
        ("JSON", "faulty:cpu", "Abs", tmp_path / "cut.json"),
        ("--op", "faulty:cpu", "Abs", good[1]),
    ]:
        with pytest.raises(InputError, match=words):
            conform(target, operator, baseline=baseline)


def test_a_damaged_cache_is_made_again(suite, monkeypatch, tmp_path):
    from onnx.backend.test import loader

    few = [case for case in loader.load_model_tests(kind="node") if case.name == "test_abs"]
    monkeypatch.setattr(loader, "load_model_tests", lambda kind: few)
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path))
    with open_suite() as first:
        file = first.folder / "test_abs/test_data_set_0/output_0.pb"
        right = file.read_bytes()
    onnx.save_tensor(onnx.numpy_helper.from_array(np.zeros((3, 4, 5), np.float32), "y"), file)
    with open_suite():
        assert file.read_bytes() == right
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(file))
    with open_suite() as uncached:
        assert uncached.cases == first.cases


def test_a_terminal_gets_a_bar_and_an_interrupt_leaves_no_child(pid_dir):
    ours, theirs = pty.openpty()
    hanging = [*NORMCHECK, "conformance", "--target", "faulty:cpu,fault=hangs", "--op", "Relu", "--processes", "2"]
    with subprocess.Popen([*hanging, "--timeout", "600"], stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        try:
            shown = b""
            while len(pids_in(pid_dir)) < 2 or b"0/2" not in shown:
                shown += os.read(ours, 65536)
            process.send_signal(signal.SIGINT)
            with suppress(OSError):  # the terminal closes with the command
                while os.read(ours, 65536):
                    pass
            assert process.wait(60) == 130
        finally:
            process.kill()
            os.close(ours)
    assert eventually(lambda: all(map(is_gone, pids_in(pid_dir))))
