"""A language model through the service: its baseline, its history, and its text in every report and page."""

import csv
from xml.etree import ElementTree

from playwright.sync_api import expect

from normcheck.schema.results import Generation
from normcheck_api.store import series
from support import decoders
from support.browser import charts_drawn, database_of, visiting
from support.stored import result, store_job

MARKUP = "<b> =cmd `x` @all </pre>"


def test_generated_text_stays_text_and_a_baseline_is_found(embedded, browser, tmp_path):
    # It can write nothing but markup.
    found = decoders.weights()
    found["head"][:, :90] = 0
    good, bad = (
        decoders.decoder(tmp_path / f"{n}.onnx", found=w) for n, w in enumerate([found, decoders.quantised(found, 2)])
    )
    (prompts := tmp_path / "prompts.txt").write_text("w1 w2\n")
    fields = {
        "generate": 6,
        "prompt": MARKUP,
        "prompts": prompts,
        "tokenizer": decoders.tokenizer(tmp_path),
        "name": "lm",
    }

    def finished(model, **more):
        return embedded.finished(embedded.submit(model, "openvino:cpu", **fields | {"time": 0.01} | more))

    assert finished(good, branch="main")["verdict"] == "pass"
    [gated] = finished(good, baseline="main")["runs"]
    assert (gated["outcome"], gated["comparison"]["base_model"]) == ("pass", good.name)
    job = finished(bad, reference_model=good, no_diagnose="true")
    generation = job["runs"][0]["generation"]
    text = generation["texts"][0]
    assert job["verdict"] == "fail"

    def report(name):
        return embedded.http.get(f"/jobs/{job['id']}/{name}").text

    before, inside, *after = report("summary.md").split("```")
    assert (MARKUP in inside, "[>>]" in inside, "<b>" in before + "".join(after[::2])) == (True, True, False)
    assert MARKUP in ElementTree.fromstring(report("junit.xml")).find(".//failure").text
    [row] = csv.DictReader(report("runs.csv").splitlines())
    assert float(row["tokens_per_s"]) == generation["tokens_per_s"]
    with visiting(browser, embedded.url) as page:
        page.goto(f"/ui/jobs/{job['id']}")
        charts_drawn(page)
        expect(page.locator(".generated mark").nth(1)).to_have_text(text["text"][text["shared"] :])
        expect(page.locator("#generation")).to_contain_text(MARKUP)
        expect(page.locator("#generation b, #generation pre")).to_have_count(0)
        page.goto("/ui/history?name=lm")
        charts_drawn(page)
        expect(page.locator("figcaption").nth(1)).to_contain_text("Tokens per second")


def test_history_finds_a_shift_in_either_figure_and_keeps_other_prompts_apart(embedded):
    def add(first, speed, **fields):
        generation = Generation(steps=8, prompts=1, prompt_tokens=3, cache="", first_token_ms=first, tokens_per_s=speed)
        found = result().model_copy(update={"generation": generation})
        return store_job(database, "shifting", {"onnxruntime:cuda": found}, **{"generate": 8} | fields).id

    with database_of(embedded) as database:
        ids = [add(10 if n < 6 else 30, 100 if n < 12 else 40) for n in range(18)]
        add(10, 100, prompt=["another"])
        add(10, 100, generate=9)
        first, *others = series.page(database, "shifting").series
        shifts = series.history(database, first.id).shifts
    assert len(others) == 2
    assert [(one.metric, one.job_id, one.after) for one in shifts] == [
        ("first_token_ms", ids[6], 30),
        ("tokens_per_s", ids[12], 40),
    ]
    assert "tokens_per_s" in embedded.http.get("/ui/history?name=shifting").text
