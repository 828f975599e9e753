"""Runs on a data set in each report."""

import ast
import csv
import io
import shlex
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from normcheck import Job, Run
from normcheck.reports.command import reproduce
from normcheck.reports.csv import as_csv
from normcheck.reports.junit import as_junit
from normcheck.reports.markdown import as_markdown
from normcheck.reports.metrics import amount, difference
from normcheck.schema.results import verdict_of
from normcheck.schema.spec import JobSpec
from normcheck.testing import assert_passes
from normcheck_cli.outputs import show_job
from support.measured import DATASET, file, layers, measured, metric, use

ODD = '=<b>x</b> | `c` ``` *e* @me #1 \\ ]]> "q"'


def job(*results, **fields):
    runs = [Run(id="r", target=f"t{n}:cpu", state="finished", **dict(one)) for n, one in enumerate(results)]
    spec = JobSpec(model=file("a"), targets=["onnx:cpu"], dataset=DATASET, **fields)
    header = {"id": "j", "state": "finished", "name": "net", "created_at": datetime.now(UTC)}
    return Job(**header, verdict=verdict_of(run.outcome for run in runs), spec=spec, runs=runs)


def rendered(markdown):
    return ElementTree.fromstring(f"<body>{MarkdownIt().enable('table').render(markdown)}</body>")


def test_every_report_has_the_metric_the_data_set_and_a_remedy_that_can_be_pasted(capsys):
    classes = [{"name": "tabby", "samples": 54, "value": 0.5, "reference": 1}]
    flipped = [{"name": "tabby/7.png", "label": "tabby", "answer": "lynx", "reference_answer": "tabby"}]
    read = use(class_order="sorted by name", preprocessing="cropped to 8x8", unreadable=["bad.png: empty"])
    read.unreadable_count = 7
    nodes = [ODD, "/long" * 200, "third"]
    found = measured(
        metric(classes=classes, flipped=flipped, lost=35, gained=2), dataset=read, diagnosis=layers(*nodes)
    )
    show_job(failed := job(found))
    with pytest.raises(AssertionError) as raised:
        assert_passes(failed)
    markdown = "\n".join(rendered(as_markdown([failed])).itertext())
    junit = "\n".join(ElementTree.fromstring(as_junit([failed])).itertext())
    for text in (capsys.readouterr().out, markdown, junit, str(raised.value)):
        figures = (
            "91.50%",
            "97.50%",
            "6.00 points",
            "5.50 to 6.50",
            "35 lost",
            "6.10 to 0.30 points",
            "6.5 dB",
            "12.5%",
        )
        for part in (*figures, "sorted by name", "cropped", "bad.png", "6 more", "'tabby' 100", "7.png", "check: pass"):
            assert part in text
        pasted = next(line for line in text.splitlines() if line.lstrip().startswith("["))
        assert ast.literal_eval(pasted.strip()) == nodes[:2]


@pytest.mark.parametrize(
    ("found", "cases"),
    [
        (measured(metric(0.975)), [None, None]),
        (measured(metric(0.975), metric(0.9, name="top5")), [None, None, "failure"]),
        (measured(metric(0.965)), [None, "error"]),
        (measured(metric(0.975), device="mismatch"), ["failure", None]),
        (measured(metric(0.9), device="inconclusive", outcome="mismatch"), ["error", "failure"]),
        (measured(metric(0.965), outcome="slower"), ["failure", "error"]),
        (measured(metric(0.975), outcome="inconclusive"), ["error", None]),
        (measured(metric(0.9, None)), [None, "skipped"]),
        (measured(metric(0.975, against="base.onnx"), metric(0.975, 1)), [None, None, "failure"]),
    ],
)
def test_junit_tells_the_device_from_each_metric(found, cases):
    written = list(ElementTree.fromstring(as_junit([job(found)])).iter("testcase"))
    assert [next((part.tag for part in case if part.tag != "system-out"), None) for case in written] == cases
    assert len({case.get("name") for case in written}) == len(cases)


def test_csv_gains_columns_only_at_its_end():
    two = measured(metric(0.75, 1, name="=own"), metric(0.5, None, name="top5"), dataset=use(name="@val"))
    header, *_ = rows = list(csv.reader(io.StringIO(as_csv([job(two, measured())]))))
    first, second = (dict(zip(header, row, strict=True)) for row in rows[1:])
    assert header.index("message") == 22
    assert (first["metric"], first["dataset"], first["other_metrics"]) == ("'=own", "'@val", "top5=0.5")
    figures = [float(first[key]) for key in ("metric_value", "metric_reference", "drop", "drop_low", "drop_high")]
    assert figures == pytest.approx([0.75, 1, 0.25, 0.245, 0.255])
    assert (second["metric"], second["drop"]) == ("", "")


def test_names_of_classes_samples_and_metrics_stay_text(capsys):
    classes = [{"name": ODD, "samples": 1, "value": 0, "reference": 1}]
    flipped = [{"name": "\x1b[2J\n# up", "text": ODD, "label": ODD, "answer": ODD, "reference_answer": ODD}]
    odd = job(measured(metric(name=ODD, against=ODD, classes=classes, flipped=flipped), dataset=use(name=ODD)))
    page = rendered(as_markdown([odd]))
    assert not {"b", "em", "h1"} & {element.tag for element in page.iter()}
    assert [cell.text.replace("\u200b", "") for cell in page.iter("td")].count(ODD) == 2
    assert ODD in ElementTree.fromstring(as_junit([odd])).findall(".//testcase")[1].get("name")
    show_job(odd)
    assert "\x1b" not in capsys.readouterr().out


def test_a_metric_is_written_in_its_own_unit_and_a_small_loss_is_no_zero():
    psnr, top1 = metric(name="psnr", bounded=False), metric()
    assert (amount(psnr, 31.25), difference(psnr, 0.5)) == ("31.25 dB", "0.50 dB")
    assert (amount(top1, 0.99998), difference(top1, 2e-5), difference(top1, -0.0)) == (
        "99.9980%",
        "0.002 points",
        "0.00 points",
    )


def test_the_repeat_command_has_the_data_set_and_its_options():
    files = {"classes": file("c", "classes.txt"), "tokenizer": file("e", "tokenizer.json")}
    failed = job(measured(metric()), metrics=["top1", "top5"], max_drop=0, limit=100, image={"std": [0.5]}, **files)
    words = " ".join(shlex.split(reproduce(failed, failed.runs[0])))
    for part in ("dataset val.zip", "classes classes.txt", "tokenizer tokenizer.json", "metric top1 --metric top5"):
        assert f"--{part}" in words
    assert all(f"--{part}" in words for part in ("max-drop 0%", "limit 100", "image-std 0.5"))
