"""What the pages show, on a service with no workers whose results the tests store."""

import json
import uuid
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from normcheck.schema import results
from normcheck.schema.fleet import CanaryResult
from normcheck_api.dashboard.wording import MEANINGS, MISSING
from normcheck_api.store import queue, workers
from support.browser import charts_drawn, database_of, poll, visiting
from support.measured import DATASET, file, layers, measured, metric, picture, use
from support.running import eventually
from support.servers import Lab
from support.stored import offer, queue_job, result, store_job

CUDA, NPU = "onnxruntime:cuda", "openvino:npu"
PAGES = ["/", "/ui/jobs", "/ui/history", "/ui/compare", "/ui/fleet", "/ui/submit"]
HOSTILE = """<img src=x onerror=alert(1)><a href="/x">'"&amp;%{x}</script>"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("pages")) as lab:
        lab.start_redis()
        lab.start_api()
        lab.while_empty = {path: lab.http.get(path) for path in PAGES}
        yield lab


@pytest.fixture
def database(lab):
    with database_of(lab) as opened:
        yield opened


@pytest.fixture
def page(browser, lab):
    with visiting(browser, lab.url) as page:
        yield page


def comparison(**more):
    sides = {"base_p50_ms": 4, "candidate_p50_ms": 4.5, "base_model": "base.onnx", "base_target": CUDA} | more
    figures = {"ratio": 1.12, "low": 1.09, "high": 1.15, "confidence": 0.95, "margin": 0.05, "seconds": 9}
    return results.Comparison(ratios=[1.1, 1.12, 1.14], **figures, **sides)


def figure(page, chart):
    return json.loads(page.locator(chart).get_attribute("data-figure"))


def test_an_empty_service_shows_how_to_begin_under_a_strict_policy(lab):
    assert f"NORMCHECK_URL={lab.url} normcheck submit" in lab.while_empty["/"].text
    assert "normcheck worker" in lab.while_empty["/ui/fleet"].text
    for answer in lab.while_empty.values():
        policy = answer.raise_for_status().headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
        assert "unsafe" not in policy


def test_outcomes_differ_in_word_and_shape_and_what_is_missing_is_no_zero(page, database):
    outcomes = [status for status in MEANINGS if status not in ("queued", "running", "cancelled", "suspect")]
    for outcome in outcomes:
        store_job(database, outcome, {CUDA: result(outcome)}, branch="outcomes")
    store_job(database, "pass", {NPU: result("pass", error=0)}, branch="outcomes")
    page.goto("/?branch=outcomes")
    shapes = set()
    for outcome in outcomes:
        first, second = page.locator(f"#model-{outcome} td").all()
        assert first.inner_text().split() == [outcome, "not", "measured"]
        assert " ".join(second.inner_text().split()) == (f"pass {MISSING} · err 0" if outcome == "pass" else "not run")
        shapes.add(page.locator(first.locator("use").get_attribute("href") + " path").get_attribute("d"))
    assert len(shapes) == len(outcomes)
    assert page.locator("#matrix tbody th").last.inner_text() == "pass"


def test_filters_live_in_the_address(page, database):
    store_job(database, "ours", {CUDA: result()}, branch="a&b", labels={"team": "x=1"})
    store_job(database, "theirs", {CUDA: result()}, branch="a&b", labels={"team": "y"})
    page.goto("/")
    page.get_by_label("Branch").fill("a&b")
    page.get_by_label("Label").fill("team=x=1")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.url.endswith("/?branch=a%26b&label=team%3Dx%3D1")
    expect(page.locator("#matrix tbody th")).to_have_text(["ours"])
    expect(page.locator("#recent tbody th")).to_have_text(["ours"])


def test_an_update_keeps_scroll_focus_and_typed_text(page, database):
    for number in range(25):
        store_job(database, f"kept-{number:02}", {CUDA: result()}, branch="kept")
    page.goto("/?branch=kept")
    page.get_by_label("Label").fill("half typ")
    cell = page.locator("#model-kept-20 .cell")
    cell.focus()
    page.evaluate("scrollTo(0, 150); document.querySelector('.matrix').scrollTop = 300")
    # Its row moves to the top, a row is added, and a whole card appears.
    store_job(database, "kept-20", {CUDA: result("crash")}, branch="kept")
    waiting = queue_job(database, "kept-zz", [NPU], branch="kept")
    poll(page)
    expect(page.locator("#open")).to_contain_text("kept-zz")
    queue.cancel(database, waiting)
    expect(page.locator("#matrix tbody th").first).to_have_text("kept-20")
    expect(cell.first).to_be_focused()
    expect(page.get_by_label("Label")).to_have_value("half typ")
    assert page.evaluate("scrollY") == 150
    assert page.evaluate("document.querySelector('.matrix').scrollTop") >= 300


def test_polls_are_conditional_and_pause_in_a_hidden_tab(page):
    page.clock.install()
    page.goto("/ui/jobs")
    eventually(lambda: poll(page).status == 304)
    # Headless Chromium has no hidden tabs, so the page is told that it is one.
    hide = "on => { Object.defineProperty(document, 'hidden', {value: on, configurable: true}); %s }"
    hide %= "document.dispatchEvent(new Event('visibilitychange'))"
    page.evaluate("() => { const real = fetch; window.polls = 0; window.fetch = (...all) => (polls++, real(...all)) }")
    page.evaluate(hide, True)
    before = page.evaluate("polls")
    page.clock.run_for(60_000)
    assert page.evaluate("polls") == before
    page.evaluate(hide, False)
    assert page.evaluate("polls") > before


def test_history_marks_a_shift_leaves_gaps_and_opens_a_run(page, database):
    stored = []
    for number in range(12):
        new = number >= 7
        found = result(p50=None if number == 2 else 8 if new else 4, error=0, runtime_version="2.0" if new else "1.0")
        stored.append(store_job(database, "drifting", {CUDA: found, NPU: result(p50=1)}, commit=f"c{number}"))
    page.goto("/ui/history?name=drifting")
    expect(page.locator("#latency .annotation")).to_have_text("runtime changed")
    expect(page.locator("#shifts tbody tr")).to_contain_text(["runtime 1.0 → 2.0"])
    assert figure(page, "#latency")["data"][0]["y"][:4] == [4, 4, None, 4]
    # Exact results are drawn, and the target that measured no error has no point.
    expect(page.locator("#error .point")).to_have_count(12)
    point = page.locator("#latency .trace").first.locator(".point").last
    with page.expect_navigation():
        point.hover(force=True)
        expect(page.locator("#latency .hovertext")).to_contain_text("c11")
        point.click(force=True)
    assert page.url.endswith(f"/ui/runs/{stored[-1].runs[0].id}")


def test_compare_draws_the_gate_and_sets_two_jobs_side_by_side(page, database):
    base = store_job(database, "gated", {CUDA: result(p50=4), NPU: result(p50=1)})
    gated = store_job(database, "gated", {CUDA: result("slower", 5, runtime_version="2.0", comparison=comparison())})
    page.goto("/ui/compare")
    chart = f"#paired-{gated.runs[0].id}"
    expect(page.locator(chart)).to_contain_text("margin 5%")
    interval = figure(page, chart)["data"][0]
    assert [*interval["x"], *interval["error_x"]["arrayminus"], *interval["error_x"]["array"]] == pytest.approx(
        [12, 3, 3]
    )
    page.locator(f"#job-{base.id}").get_by_role("link", name="base").click()
    page.locator(f"#job-{gated.id}").get_by_role("link", name="candidate").click()
    cuda, npu = page.locator("#targets .card").nth(0), page.locator("#targets .card").nth(1)
    expect(cuda.get_by_role("row", name="p50")).to_contain_text("+25.0%")
    expect(cuda.get_by_role("row", name="runtime")).to_contain_text("changed")
    expect(npu).to_contain_text("not run")
    charts_drawn(page)


def test_the_fleet_shows_runs_canaries_and_queues(page, database):
    busy, sick, targets = uuid.uuid4().hex, uuid.uuid4().hex, ["mnn:vulkan", "mnn:opencl"]
    workers.register(database, busy, offer(targets[0], name="busy-box"), 3600)
    workers.register(database, sick, offer(targets[1], name="sick-box"), 3600)
    workers.record_canary(database, sick, CanaryResult(passed=False, message="It gave zeros."))
    job_id = queue_job(database, "in-hand", targets)
    queue.claim(database, busy, offer(targets[0]), 3600)
    page.goto("/ui/fleet")
    expect(page.locator(f"#worker-{busy}").get_by_role("link")).to_have_text("in-hand")
    expect(page.locator(f"#worker-{sick} td")).to_contain_text(["quarantined", "It gave zeros."])
    expect(page.locator("#queues").get_by_role("row", name=targets[1]).locator("td")).to_contain_text(["none", "1"])
    page.locator(f"#worker-{busy}").get_by_role("button", name="Drain").click()
    expect(page.locator(f"#worker-{busy} .badge").first).to_have_text("draining")
    page.goto("/ui/submit")
    expect(page.locator(".tick:has([value^=mnn]) .absence")).to_contain_text(["quarantined", "draining"])
    queue.cancel(database, job_id)


def test_a_chain_is_shown_in_order_with_the_step_at_fault_marked(page, database):
    pt2, onnx = ({"filename": name, "sha256": "1" * 64} for name in ("net.pt2", "net.onnx"))
    steps = [
        results.StepError(name="net.pt2", ran_on="torch:cpu"),
        results.StepError(name="net.onnx", ran_on="onnx:cpu", passed=True, l2_rel=0, linf=0, added_l2_rel=0),
        results.StepError(name="m.onnx", ran_on="onnx:cpu", passed=False, l2_rel=0.25, linf=3, added_l2_rel=0.25),
        results.StepError(name=CUDA, passed=False, l2_rel=0.26, linf=3, added_l2_rel=0.002),
    ]
    place = {"step": "m.onnx", "module": "blocks.0.norm", "source": "net.py:7: x = self.norm(x) if a < b else x"}
    diagnosis = results.Diagnosis(cause="node", message="The epsilon of 'norm' differs.", steps=steps, **place)
    runs = {CUDA: result("mismatch", diagnosis=diagnosis), NPU: result()}
    job = store_job(database, "chain", runs, reference_model=pt2, reference_between=[{"model": onnx}])
    failed, passed = job.runs
    for path in (f"/ui/jobs/{job.id}", f"/ui/runs/{failed.id}"):
        page.goto(path)
        expect(page.locator("#steps li b")).to_have_text(["net.pt2", "net.onnx", "m.onnx", CUDA])
        expect(page.locator("#steps .badge")).to_have_text(["right", "at fault", "wrong"])
        expect(page.locator("#steps .at-fault b")).to_have_text("m.onnx")
        expect(page.locator("#steps li").last.locator("dd")).to_have_text(["0.26", "3", "0.002"])
        expect(page.locator("#whereabouts dd")).to_have_text(list(place.values()))
    page.goto(f"/ui/runs/{passed.id}")
    expect(page.locator("#steps li b")).to_have_text(["net.pt2", "net.onnx", "m.onnx", NPU])
    assert page.locator("#steps :is(.at-fault, .badge, dd)").count() == 0


def test_hostile_names_stay_text_and_fit_a_phone(browser, lab, database):
    text, long = HOSTILE, HOSTILE + "w" * 150
    output = results.OutputResult(name=long, input_set=text, passed=False, message=text, l2_rel=1)
    output.histogram = [results.ErrorBin(up_to=1, count=3)]
    diagnosis = results.Diagnosis(
        cause="node",
        message=long,
        nodes=[text],
        command=long,
        step=long,
        steps=[results.StepError(name=text), results.StepError(name=long, ran_on=long, problem=long, l2_rel=1)],
        tensor=results.TensorPair(name=long, counterpart=text, against=text, paired_by="name"),
        module=long,
        source=long,
        details=[results.BlamedNode(name=long, operator=text, domain=text, attributes={text: text})],
        errors_by_node=[results.NodeError(node=text, operator=text, l2_rel=0.1)],
    )
    found = result("mismatch", 3, message=long, log=long, warnings=[long], diagnosis=diagnosis, runtime_version=text)
    found.checks = [results.Check(name="first_run", passed=False, outputs=[output])]
    found.profile = [results.NodeTime(node=long, operator=text, ms=1, share=1)]
    found.comparison = comparison(base_model=long)
    job = store_job(database, long, {CUDA: found}, branch=text, commit=text, labels={"key": long})
    workers.register(database, uuid.uuid4().hex, offer("openvino:gpu", name=long, device=long), 3600)
    with visiting(browser, lab.url, viewport={"width": 360, "height": 740}, color_scheme="dark") as page:

        def inspect():
            charts_drawn(page)
            assert text in page.locator("main").inner_text(), page.url
            assert page.locator("main img, main script, a[href='/x'], .chart a").count() == 0, page.url
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.url

        for path in [
            f"/?{urlencode({'branch': text})}",
            *PAGES[1:],
            f"/ui/compare?base={job.id}&candidate={job.id}",
            f"/ui/jobs/{job.id}",
        ]:
            page.goto(path)
            inspect()
        assert page.locator("#log pre").inner_text() == long
        assert text[:10] in page.locator("#node-errors .annotation").text_content()
        page.locator("#node-errors .point").last.hover(force=True)
        expect(page.locator("#node-errors .hovertext")).to_contain_text(text)
        with page.expect_navigation():
            page.locator(".actions").get_by_role("link", name="History").click()
        page.locator("#latency .point").hover(force=True)
        expect(page.locator("#latency .hovertext")).to_contain_text(text[:20])
        inspect()


def test_a_run_on_a_data_set_shows_its_drop_samples_and_layers_as_text_on_a_phone(browser, lab, database):
    long = HOSTILE + "w" * 150
    unfit = [f"{lab.url}/static/logo.svg", "data:image/svg+xml;base64,PHN2Zy8+", "data:image/png;base64,PHN2Zy8+"]
    flipped = [
        {"name": long, "label": long, "answer": HOSTILE, "reference_answer": long, "picture": url, "text": long}
        for url in (picture("png"), picture("jpeg"), *unfit, f'{picture()}" onload="alert(1)')
    ]
    classes = [{"name": long, "samples": 54, "value": 0.5, "reference": 1}]
    found = measured(
        metric(name=long, against=long, classes=classes, flipped=flipped),
        metric(31.5, None, "psnr", bounded=False),
        p50=2,
        dataset=use(name=long, key="hostile", class_order=long, unreadable=[long], unreadable_count=1),
        diagnosis=layers(HOSTILE, long, "third"),
    )
    job = store_job(database, "odd", {CUDA: found}, dataset=DATASET, model=file("a", long), branch="odd")
    with visiting(browser, lab.url, viewport={"width": 360, "height": 740}) as page:
        others = ["/?branch=odd", "/ui/history?name=odd", f"/ui/compare?base={job.id}&candidate={job.id}"]
        for path in [*others, f"/ui/runs/{job.runs[0].id}/variants", f"/ui/jobs/{job.id}"]:
            page.goto(path)
            charts_drawn(page)
            assert all(part in page.locator("main").inner_text() for part in (HOSTILE[:5], "91.50%")), path
            assert page.locator("main img:not(#flipped img), main script, a[href='/x'], .chart a").count() == 0, path
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert page.locator("#flipped img").evaluate_all("all => all.map(img => img.naturalWidth)") == [8, 8]
        drop = figure(page, "#drop-1")
        [at], whiskers = drop["data"][0]["x"], drop["data"][0]["error_x"]
        assert [at, *whiskers["array"], drop["layout"]["shapes"][-1]["x0"]] == pytest.approx([6, 0.5, 1])
        expect(page.locator("#layer-errors .point")).to_have_count(3)
        assert json.loads(page.locator("#remedy code").inner_text()) == [HOSTILE, long]
        expect(page.locator("#classes tbody td").last).to_have_text("50.00 points")
        expect(page.locator(":is(#metric-1, #metric-2, #checks) h2 .badge")).to_have_text(["fail", "measured", "pass"])


def test_accuracy_against_latency_marks_the_best_trade_offs(page, database):
    def variant(name, value, p50, batch=1):
        found = measured(metric(value), p50=p50, dataset=use(key="choice", timed_batch_size=batch))
        models = {"model": file(name[0], f"{name}.onnx"), "reference_model": file("f")}
        return store_job(database, name, {CUDA: found}, dataset=DATASET, **models).runs[0].id

    variant("float", 0.975, 4)
    variant("dull", 0.972, 3)
    variant("elsewhere", 0.975, None)
    batched, broken = variant("batched", 0.973, 16, batch=8), variant("crude", 0.9, 1)
    page.goto(f"/ui/runs/{broken}")
    page.get_by_role("link", name="Accuracy against latency").click()
    expect(page.locator("#variants tbody th")).to_have_text(
        ["crude.onnx", "batched.onnx best trade-off", "dull.onnx", "float.onnx best trade-off", "elsewhere.onnx"]
    )
    best, points = figure(page, "#trade-offs")["data"]
    assert (best["x"], points["x"], points["y"]) == ([2, 4], [1, 2, 3, 4], pytest.approx([90, 97.3, 97.2, 97.5]))
    assert [symbol == "x" for symbol in points["marker"]["symbol"]] == [True, False, False, False]
    point = page.locator("#trade-offs .trace").last.locator(".point").nth(1)
    with page.expect_navigation():
        point.hover(force=True)
        expect(page.locator("#trade-offs .hovertext")).to_contain_text("97.30%")
        point.click(force=True)
    assert page.url.endswith(batched)


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/ui/jobs/absent", 404, "no job"),
        ("/ui/runs/%00", 404, "no run"),
        ("/ui/compare?base=absent", 404, "no job"),
        ("/?label=nonsense", 422, "KEY=VALUE"),
        ("/ui/jobs?cursor=x", 422, "ursor"),
        ("/ui/nowhere", 404, "no page"),
        ("/ui/jobs/absent/more", 404, "no page"),
        ("/ui/history?name=absent", 200, "No history"),
    ],
)
def test_a_bad_address_gets_a_page_that_says_why(lab, path, status, words):
    answer = lab.http.get(path)
    assert (answer.status_code, answer.headers["content-type"]) == (status, "text/html; charset=utf-8")
    assert words in answer.text


def test_an_outage_is_said_and_the_page_catches_up(page, lab, database):
    page.goto("/?branch=outage")
    lab.api.stop()
    expect(page.locator("#connection")).to_contain_text("unreachable")
    store_job(database, "meanwhile", {CUDA: result()}, branch="outage")
    lab.start_api()
    expect(page.locator("#matrix")).to_contain_text("meanwhile")
    expect(page.locator("#connection")).to_be_hidden()
    page.problems[:] = [problem for problem in page.problems if "ERR_CONNECTION" not in problem]
