"""Whether the pages say rightly what is broken, since when, and what differs. The tests store the results."""

import json
import re
import uuid

import numpy as np
import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from normcheck.schema import results
from normcheck.schema.fleet import CanaryResult
from normcheck.schema.service import Checkout
from normcheck.schema.spec import JobSpec
from normcheck_api.dashboard.wording import short, shortened
from normcheck_api.store import jobs, queue, schema, workers
from support import records
from support.measured import file
from support.stored import offer, queue_job, result

CUDA, HALF = "onnxruntime:cuda", "onnxruntime:cuda,precision=f16"


def figure(page, chart):
    return json.loads(page.locator(chart).get_attribute("data-figure"))


def commits(site, outcomes, branch="main", first=1, p50=4, **fields):
    """Runs that never reached the device are in no series."""
    found = (
        result(one, p50, 1e-7) if one in ("pass", "mismatch") else result(one, environment=None) for one in outcomes
    )
    return [site.store("m", {CUDA: one}, branch=branch, commit=f"v{n}", **fields) for n, one in enumerate(found, first)]


def test_nothing_turns_a_failing_main_green(site):
    page, (_, _, failed) = site.page, commits(site, ["pass", "mismatch", "mismatch"])
    commits(site, ["pass"])
    commits(site, ["pass"], "topic", 4)
    commits(site, ["measured", "unavailable"], first=5)
    site.store("loose", {CUDA: result("crash")})
    site.store("old style", {CUDA: result("crash")}, branch="master")
    site.open("/?show=problems")
    expect(page.locator("#matrix .cell")).to_have_text(re.compile("mismatch.*at v3, then unavailable"))
    expect(page.locator("#subject")).to_have_text(re.compile("main.*v6"))
    expect(page.locator(".elsewhere tbody th")).to_have_text(["old style", "loose"])
    site.follow(page.locator("#matrix tbody th a"))
    expect(page.locator("#states tbody td")).to_contain_text(["mismatch", "v3", "since v2", "unavailable"])
    page.goto(f"/ui/jobs/{failed.id}")
    expect(page.locator("#since a")).to_have_text(["v2", "v1"])

    site.open("/?branch=topic")
    for link in ("Jobs", "Fleet", "History", "m", "Matrix"):
        site.follow(page.get_by_role("link", name=link, exact=True).first)
        assert "branch=topic" in page.url
    site.follow(page.locator("#matrix a.is-pass"))
    expect(page.locator("#verdict .now")).to_have_text(re.compile("main: mismatch at v3, failing since v2"))


def test_history_draws_a_branch_apart_and_in_the_order_of_commits(site):
    page = site.page
    commits(site, ["pass"] * 4)
    commits(site, ["pass"] * 3, "heavy", 5, p50=130, model=file("1"))
    commits(site, ["pass"] * 3, first=8)
    for commit, priority in (("v11", 0), ("v12", 9)):
        queue_job(site.database, "m", [CUDA], project=site.project, branch="main", commit=commit, priority=priority)
    for p50 in (4.1, 4):
        queue.finish(site.database, "w", queue.claim(site.database, "w", offer(CUDA), 600), result(p50=p50))
    site.open("/ui/history?name=m")
    assert [line["y"] for line in figure(page, "#latency")["data"]] == [[4] * 8 + [4.1]]
    assert page.locator("#shifts tbody tr").count() == 0
    site.follow(page.locator("#branches").get_by_role("link", name="heavy"))
    own, base = figure(page, "#latency")["data"]
    assert (own["name"], own["x"], own["y"]) == (f"{CUDA} on heavy", [4, 5, 6], [130] * 3)
    assert (base["name"], base["x"][3:5]) == (f"{CUDA} on main", [3, 7])
    assert page.locator("#shifts tbody tr").count() == 0


def test_every_run_has_a_mark_and_the_line_breaks_where_nothing_was_measured(site):
    page, worker = site.page, uuid.uuid4().hex
    stored = commits(site, ["pass", "timeout", "crash", "error", "pass"])
    workers.register(site.database, worker, offer(CUDA, name=worker), 600)
    queue_job(site.database, "m", [CUDA], project=site.project, branch="main", commit="v6")
    queue.finish(site.database, worker, queue.claim(site.database, worker, offer(CUDA), 600), result(p50=4))
    workers.record_canary(site.database, worker, CanaryResult(passed=False, message="Zeros."))
    site.open("/ui/history?name=m")
    [line], [marks] = (figure(page, chart)["data"] for chart in ("#latency", "#outcomes"))
    assert line["y"] == [4, None, None, None, 4, 4]
    assert line["marker"]["symbol"][-1] != line["marker"]["symbol"][0]
    assert len(set(marks["marker"]["symbol"])) == 5
    expect(page.locator("#states tbody td")).to_contain_text(["pass", "v5", "since v5", "suspect"])
    mark = page.locator("#outcomes .point").nth(1)
    with page.expect_navigation():
        mark.hover(force=True)
        expect(page.locator("#outcomes .hovertext")).to_contain_text("v2: timeout")
        mark.click(force=True)
    assert page.url.endswith(stored[1].runs[0].id)
    expect(page.locator("#verdict .now")).to_contain_text("pass at v5")
    site.open()
    expect(page.locator("#totals dd")).to_have_text(["0", "1", "0", "0"])
    site.follow(page.locator("#recent tbody th a").first)
    expect(page.locator("#verdict h2")).to_have_text("Suspect")


def test_a_later_failure_changes_no_shift_and_an_abandoned_series_says_so(site):
    for n, error in enumerate([1e-7] * 5 + [1e-5] * 5 + [1]):
        runs = {CUDA: result("mismatch" if error == 1 else "pass", 4, error)} | ({HALF: result(p50=1)} if n < 2 else {})
        site.store("m", runs, branch="main", commit=f"nightly-2026-12-{n + 10}-linux-x86")
    site.open("/ui/history?name=m")
    page = site.page
    expect(page.locator("#shifts tbody tr")).to_contain_text(["within the limit"])
    assert page.locator("p.note").count() == 0
    expect(page.locator("#series tr:has(.none) th")).to_have_text([HALF])
    expect(page.locator("#states tr", has_text="not run since").locator("th")).to_have_text([HALF])
    assert len(set(figure(page, "#error")["layout"]["xaxis"]["ticktext"])) == 11
    site.open()
    expect(page.locator(".cell.is-old")).to_contain_text("at nightly-2026-12-11")


def test_side_by_side_leads_with_what_was_asked(site):
    page, weights = site.page, [file(digit, "w.bin") for digit in "12"]
    base = site.store("Net", {CUDA: result(p50=1)}, shapes={"x": [1, 3]}, external_data=weights[:1], commit="old")
    for _ in range(20):
        queue.cancel(site.database, queue_job(site.database, "filler", [CUDA], project=site.project))
    asked = {"shapes": {"x": [64, 3]}, "seed": 7, "rule": {"linf": 0.5}, "reference": "onnx:cpu"}
    sides = {"base_p50_ms": 4, "candidate_p50_ms": 4, "base_model": "m.onnx", "base_target": CUDA, "seconds": 1}
    paired = results.Comparison(ratio=1, low=1, high=1, confidence=0.95, margin=0.05, ratios=[], **sides)
    runs, origin = {CUDA: result(p50=190, comparison=paired), HALF: result()}, {"branch": "topic", "commit": "new"}
    other = site.store("Net", runs, external_data=weights[1:], base={"job": base.id}, **asked, **origin)
    site.open("/ui/compare")
    card = page.locator(f"#comparison-{other.runs[0].id}")
    expect(card).to_contain_text("topic new")
    expect(card.locator(f"a[href$='{base.id}']")).to_have_text("old")
    page.get_by_label("Model").fill(" nET")
    page.get_by_label("Candidate").fill(f"{site.url}/ui/runs/{other.runs[0].id}?project=x#diagnosis")
    site.follow(page.get_by_role("button", name="Compare"))
    expect(page.locator(f"#job-{base.id}")).to_contain_text("x=1x3")
    site.follow(page.locator(f"#job-{base.id}").get_by_role("link", name="base"))
    listed = {row.split("\t")[0]: row for row in page.locator("#asked tbody tr").all_inner_texts()}
    assert listed.keys() == {"shape", "seed", "linf", "reference", "external data", "target", "base job"}
    assert listed["shape"].split() == ["shape", "x=1x3", "x=64x3"]
    assert len(set(page.locator("#sides dd code[title]").all_inner_texts())) == 2
    expect(page.locator("#targets h2")).to_have_text([CUDA])
    assert page.locator("#asked").bounding_box()["y"] < page.locator("#spreads").bounding_box()["y"]


def test_a_run_leads_with_its_worst_output(site):
    expectation = records.expecting(*({f"y{n}": y for n in range(150)} for y in (records.Y, -records.Y)))
    errors = {"y3": 0.01, "y20": 0.02, "y77": 500, "y90": 1, "y91": 1, "y149": 2}
    found = records.judged(expectation, lambda _, __, right: {k: y + errors.get(k, 0) for k, y in right.items()})
    site.page.goto(f"/ui/jobs/{site.store('m', {CUDA: found}).id}")
    page = site.page
    expect(page.locator("#verdict")).to_have_text(re.compile(r"'y77'.* 6 .* 150"))
    expect(page.locator("#errors-1 h2")).to_contain_text("y77")
    assert page.locator("#histogram-1").bounding_box()["y"] < page.locator("#checks").bounding_box()["y"]
    expect(page.locator("#checks td.name").first).to_contain_text("y77")
    assert page.locator("#checks td .is-pass:visible").count() <= 1


def test_a_failure_on_nan_looks_like_one_everywhere(site):
    found = records.judged(records.expecting(), records.changing(lambda y: np.where(np.abs(y) == 3, np.nan, y)))
    found.environment.device_name = "Lab GPU"
    job, page = site.store("m", {CUDA: found}), site.page
    site.open()
    expect(page.locator("#matrix .cell")).to_contain_text("err NaN")
    page.goto(f"/ui/jobs/{job.id}")
    assert page.locator("#checks meter:not(.over)").count() == 0 < page.locator("#checks meter.over").count()
    [bars] = figure(page, "#histogram-1")["data"]
    assert (bars["y"], bars["marker"]["color"]) == ([7, 1], ["--bar", "--fail"])
    site.open("/ui/history?name=m")
    chart = figure(page, "#error")
    ticks = dict(zip(chart["layout"]["yaxis"]["tickvals"], chart["layout"]["yaxis"]["ticktext"], strict=True))
    assert [ticks[y] for y in chart["data"][0]["y"]] == ["NaN"]


def test_each_way_to_fail_has_its_word_and_a_next_step(site):
    page, worker = site.page, uuid.uuid4().hex
    workers.register(site.database, worker, offer("mnn:opencl", name=worker), 600)
    hints = {"crash": "log", "timeout": "--timeout", "unsupported": "opset", "unavailable": "mnn:opencl"}
    for outcome, hint in hints.items():
        page.goto(f"/ui/jobs/{site.store(outcome, {CUDA: result(outcome)}).id}")
        expect(page.locator("#verdict h2")).to_have_text(outcome.capitalize())
        expect(page.locator("#next")).to_contain_text(hint)
    expect(page.locator("#next").get_by_role("link", name="Fleet")).to_be_visible()
    job_id = queue_job(site.database, "half", [CUDA, "openvino:npu"], project=site.project)
    queue.finish(site.database, "w", queue.claim(site.database, "w", offer(CUDA), 600), result("mismatch"))
    queue.cancel(site.database, job_id)
    page.goto(f"/ui/jobs/{job_id}")
    expect(page.locator("#verdict h2")).to_have_text("Fail")
    expect(page.locator("#counts")).to_contain_text("1 cancelled")
    site.open("/ui/jobs")
    expect(page.locator("#list td:first-child")).to_have_text(["fail", *reversed(hints)])


def test_filters_take_parts_in_any_case_and_a_bad_one_keeps_its_form(site):
    page = site.page
    for name, branch, commit, labels in (
        ("Große-Net", "main", "abc1234" + "0" * 33, {"team": "a", "kind": "x"}),
        ("Große-Net", "feature/one", "def5678" + "0" * 33, {"team": "a"}),
        ("other", "feature/two", "V9", {"kind": "x"}),
    ):
        site.store(name, {CUDA: result()}, branch=branch, commit=commit, labels=labels)

    def filtered(path, **typed):
        site.open(path)
        for label, text in typed.items():
            page.get_by_label(label, exact=True).fill(text)
        site.follow(page.get_by_role("button", name="Filter"))
        return page.locator("#list .source, #subject").all_inner_texts()

    assert filtered("/ui/jobs", Model=" GROSSE ", Branch="Feat") == ["feature/one def56780"]
    assert filtered("/ui/jobs", Label="TEAM = a, kind=x") == filtered("/ui/jobs", Commit="ABC12") == ["main abc12340"]
    assert filtered("/ui/jobs?label=team", And="kind=x") == ["main abc12340"]
    offered = page.locator("datalist option").evaluate_all("all => all.map(one => one.value)")
    assert {"other", "feature/two", "V9", "def56780", "kind=x"} <= set(offered)
    assert "feature/two, at V9" in filtered("/", Commit="v9 ")[0]
    assert "feature/one" in filtered("/ui/history", Model="net", Branch="ONE")[0]
    filtered("/", Branch="feature", Model="net")
    expect(page.locator("#problem")).to_have_text(re.compile("feature/one.*feature/two"))
    expect(page.get_by_label("Model", exact=True)).to_have_value("net")
    site.open("/ui/jobs?cursor=x&name=net")
    expect(page.get_by_label("Model", exact=True)).to_have_value("net")
    assert ["422" in page.problems.pop() for _ in range(2)] == [True, True]


def test_the_commit_of_a_dirty_job_leads_to_its_latest_run(site):
    filing = jobs.Filing(site.project, Checkout(dirty=True))
    for outcome in ("pass", "mismatch"):
        spec = JobSpec(model=file("0"), targets=[CUDA], branch="main", commit="abc1234")
        job = jobs.create(site.database, spec, None, [], 600, None, filing=filing)
        queue.finish(site.database, "w", queue.claim(site.database, "w", offer(CUDA), 600), result(outcome))
    site.page.goto(f"/ui/jobs/{job.id}")
    site.follow(site.page.locator("#heading").get_by_role("link", name="abc1234"))
    expect(site.page.locator("#matrix .cell")).to_contain_text("mismatch")


def test_pages_of_jobs_lead_both_ways(site):
    ids = [queue_job(site.database, f"job-{n}", ["mnn:cpu"], project=site.project) for n in range(101)]
    with site.database.write() as connection:
        connection.execute(update(schema.runs).where(schema.runs.c.job_id.in_(ids)).values(state="cancelled"))
    site.open("/ui/jobs?name=job")
    for link, first in (("Older", 50), ("Older", 0), ("Newer", 50), ("Newer", 100)):
        site.follow(site.page.get_by_role("link", name=link))
        expect(site.page.locator("#list tbody th").first).to_have_text(f"job-{first}")
    assert site.page.get_by_role("link", name="Newer").count() == 0


def test_a_long_commit_stays_whole_and_an_unknown_address_is_a_page(site):
    commit = "nightly-2026-12-27-linux-arm64-b"
    site.store("m", {CUDA: result()}, branch="main", commit=commit)
    site.open()
    expect(site.page.locator("#subject code")).to_have_text(commit)
    site.page.goto("/ui/nowhere")
    expect(site.page.locator("#problem h1")).to_have_text("Not found")
    assert "404" in site.page.problems.pop()


def test_a_phone_shows_several_models_and_whole_targets(site):
    page, targets = site.page, ["openvino:cpu", CUDA, HALF]
    for n in range(6):
        site.store(f"model-{n}", {one: result("crash" if (n, one) == (5, HALF) else "pass", 4, 0) for one in targets})
    page.set_viewport_size({"width": 360, "height": 740})
    site.open()
    assert page.locator("#matrix tbody tr").nth(2).evaluate("row => row.getBoundingClientRect().bottom") <= 740
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator(".pill, .cell").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
    label = page.locator(".cell.is-crash").evaluate("cell => getComputedStyle(cell, '::after').content")
    assert HALF in label


@pytest.mark.parametrize(
    "names",
    [
        ["nightly-2026-12-27", "nightly-2026-12-29"],
        [f"release-candidate-{n}-for-the-linux-arm-build" for n in (1, 2, 31)],
        ["a-long-name-one-the-same-end", "a-long-name-two-the-same-end", "quite-another-long-name", "short"],
    ],
)
def test_shortened_names_still_differ(names):
    cut = shortened(names, 14)
    assert len(set(cut.values())) == len(names)
    assert max(map(len, cut.values())) < max(map(len, names))


def test_only_a_hash_is_cut_as_one():
    assert [short(text) for text in ("n" * 32, "n" * 40, "0a" * 20)] == ["n" * 32, "n" * 40, "0a" * 4]
