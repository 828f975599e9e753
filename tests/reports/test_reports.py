import csv
import io
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from normcheck import Job, Run
from normcheck.reports.command import reproduce
from normcheck.reports.csv import as_csv
from normcheck.reports.junit import as_junit
from normcheck.reports.markdown import as_markdown
from normcheck.schema.results import Diagnosis, verdict_of
from normcheck.schema.spec import JobSpec
from normcheck.testing import assert_passes
from normcheck_cli.outputs import show_job
from support import models

ODD = "=<b>x</b> | `c` ``` [a](http://example.invalid) *e* _u_ ~~s~~ &amp; \\ ]]> $(id) 'q'"
MODEL = {"filename": "net.onnx", "sha256": "0" * 64}
PAIRED = {"ratio": 1.12, "low": 1.1, "high": 1.14, "confidence": 0.95, "margin": 0.05, "ratios": [1.1] * 6}
PAIRED |= {
    "base_p50_ms": 10,
    "candidate_p50_ms": 11.2,
    "base_model": "old.onnx",
    "base_target": "onnx:cpu",
    "seconds": 9,
}


def run(outcome, target="onnx:cpu", **fields):
    return Run(id="r", target=target, state="finished" if outcome else "queued", outcome=outcome, **fields)


def job(*runs, spec=None, name="net.onnx", **fields):
    spec = spec or JobSpec(model=MODEL, targets=["onnx:cpu"], name=name)
    header = {"id": "j", "state": "finished", "name": name, "created_at": datetime.now(UTC)}
    return Job(**header, verdict=verdict_of(one.outcome for one in runs), spec=spec, runs=list(runs), **fields)


def rendered(markdown):
    return ElementTree.fromstring(f"<body>{MarkdownIt().enable(['table', 'strikethrough']).render(markdown)}</body>")


def test_junit_blames_the_model_or_the_lab():
    kinds = {
        "failure": ["mismatch", "crash", "timeout", "unsupported", "fallback", "slower"],
        "error": ["unavailable", "error", "inconclusive", "cancelled", None],
        "skipped": ["measured"],
        "system-out": ["pass"],
    }
    root = ElementTree.fromstring(as_junit([job(*map(run, outcomes), name=kind) for kind, outcomes in kinds.items()]))
    assert [{case[0].tag for case in suite.iter("testcase")} for suite in root] == [{kind} for kind in kinds]
    assert [root.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["13", "6", "5", "1"]
    assert "normcheck run net.onnx --target onnx:cpu" in root.find(".//failure").text


def test_text_stays_text():
    profile = [{"node": ODD, "operator": "Add", "ms": 1, "share": 1}]
    odd = job(run("crash", message=ODD, log="\0\x1b[31m\ufffe\n# up", profile=profile), name=ODD)
    root = ElementTree.fromstring(as_junit([odd]))
    assert root.find(".//failure").get("message") == root.find(".//testcase").get("classname") == ODD
    page = rendered(as_markdown([odd]))
    assert not {"a", "b", "em", "s", "h1"} & {element.tag for element in page.iter()}
    assert [cell.text for cell in page.iter("td")].count(ODD) == 2
    assert page.find(".//li").text == ODD
    assert shlex.split(page.find(".//pre/code").text)[-2:] == ["--name", ODD]
    [row] = csv.DictReader(io.StringIO(as_csv([odd])))
    assert (row["name"], row["p50_ms"]) == (f"'{ODD}", "")


@pytest.mark.parametrize("message", ["- a", "+ a", "---", "1. a", "2) a", "# a", "> a", "@team sees #1"])
def test_a_message_starts_no_block_and_mentions_nobody(message):
    markdown = as_markdown([job(run("error", message=message))])
    [item] = rendered(markdown).iter("li")
    assert item.text.replace("\u200b", "") == message
    assert "@team" not in markdown


def test_markdown_is_worst_first_across_jobs_and_fits_a_comment():
    jobs = [job(*[run("pass")] * 900), job(run("unavailable"), run("slower", comparison=PAIRED)), job(run("mismatch"))]
    jobs += [job(*[run("error", message="long " * 5000)] * 200)]
    markdown = as_markdown(jobs, service="http://127.0.0.1:1")
    page = rendered(markdown)
    assert len(markdown) < 65_536
    assert page.find("h2").text.endswith("normcheck: fail")
    assert [row[2].text.split()[1] for row in page.find(".//tbody")[:3]] == ["mismatch", "slower", "unavailable"]
    assert page.find(".//a").get("href") == "http://127.0.0.1:1/ui/runs/r"
    assert "1.120 (1.100 to 1.140)" in markdown
    assert "more," in markdown


def test_terminal_and_markdown_show_comparison_profile_sweep_and_doubts(capsys):
    profile = [{"node": f"node{n}", "operator": "Conv", "ms": 0.25, "share": 0.05} for n in range(20)]
    sweep = [{"shapes": {"x": [4, 3]}, "outcome": "pass", "batch_size": 4, "p50_ms": 2, "items_per_second": 2000}]
    shown = job(run("pass", comparison=PAIRED, profile=profile, sweep=sweep, suspect=True), pruned_at=datetime.now(UTC))
    show_job(shown)
    for text in (capsys.readouterr().out, as_markdown([shown])):
        for part in ("11.2 ms", "10 ms", "old.onnx", "6 pairs", "node9", "5.0%", "x=4x3", "2000", "Retention"):
            assert part in text
        assert "pass (suspect)" in text
        assert "node10" not in text


def test_the_command_pins_the_baseline_and_holds_no_secret():
    spec = JobSpec(model=MODEL, targets=["onnx:cpu"], baseline="main", base={"model": MODEL, "job": "abc"})
    typed = {"model": "https://me:secret@example.invalid/a.onnx?key=secret", "branch": "main", "baseline": "main"}
    typed["inputs"] = ["x=https://example.invalid/x.npy?key=secret"]
    assert reproduce(job(spec=spec), run("slower"), typed) == (
        "normcheck submit https://example.invalid/a.onnx --baseline abc "
        "--inputs x=https://example.invalid/x.npy --target onnx:cpu --branch repeat --commit repeat"
    )


def test_the_documented_test(tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/ci.md").read_text(), re.S)[1]
    models.save(tmp_path / "net.onnx", "(float[4] x) => (float[4] y) { y = Relu(x) }")
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    with pytest.raises(AssertionError, match="worst element"):
        names["test_net"]("faulty:cpu,fault=wrong_last")


def test_the_assertion_takes_only_a_pass():
    good = job(run("pass"))
    assert assert_passes(good) is good
    for outcome in ("measured", "inconclusive", None):
        with pytest.raises(AssertionError, match=f"onnx:cpu: {outcome or 'queued'}"):
            assert_passes(job(run("pass"), run(outcome)))


def test_every_report_gives_the_steps_in_order_and_the_place_of_the_fault(capsys):
    steps = [
        {"name": "net.pt2", "ran_on": "torch:cpu"},
        {"name": "export/net.onnx", "ran_on": "onnx:cpu", "passed": True, "l2_rel": 0, "linf": 0, "added_l2_rel": 0},
        {"name": "net.onnx", "ran_on": "onnx:cpu", "passed": False, "l2_rel": 0.25, "linf": 3, "added_l2_rel": 0.125},
        {"name": "openvino:cpu", "problem": "its shape differs"},
    ]
    tensor = {"name": "norm_out", "counterpart": "layer_norm", "against": "net.pt2", "paired_by": "values"}
    place = {"step": "net.onnx", "module": "blocks.0.<norm>", "source": f"net.py:7: {ODD}", "tensor": tensor}
    diagnosis = Diagnosis(cause="node", message="One node is wrong.", steps=steps, **place)
    failed = job(run("mismatch", "openvino:cpu", diagnosis=diagnosis))
    show_job(failed)
    with pytest.raises(AssertionError) as raised:
        assert_passes(failed)
    markdown = "\n".join("".join(item.itertext()) for item in rendered(as_markdown([failed])).iter("li"))
    junit = ElementTree.fromstring(as_junit([failed])).find(".//failure").text
    for text in (capsys.readouterr().out, markdown, junit, str(raised.value)):
        assert all(part in text for part in (place["module"], place["source"], "'norm_out'", "'layer_norm'"))
        lines = [line.strip() for line in text.splitlines()]
        first = next(number for number, line in enumerate(lines) if line.startswith("net.pt2"))
        shown = lines[first : first + 4]
        assert [re.split(" on |: ", line)[0] for line in shown] == [step["name"] for step in steps]
        assert ["at fault" in line for line in shown] == [False, False, True, False]
        assert ("l2_rel 0," in shown[1], "0.125" in shown[2], "its shape differs" in shown[3]) == (True, True, True)
