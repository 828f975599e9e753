"""Each action does what was asked, once. The service has no real workers, so its jobs stay as they were sent."""

import os
import uuid

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from normcheck.schema.spec import FLAGS
from normcheck_api.store import jobs, queue, schema, workers
from support import models
from support.browser import poll
from support.stored import offer, queue_job, result

CPU, NPU = "onnxruntime:cpu", "openvino:npu"
GRAPH = "(float[n,2] a, float[m,2] b) => (float[n,2] y, float[m,2] z) { y = Relu(a) \n z = Neg(b) }"


@pytest.fixture
def model(tmp_path):
    return models.save(tmp_path / "net.onnx", GRAPH)


@pytest.fixture
def join(site):
    """Registers workers, which are forgotten after the test, as are its runs."""

    def register(target, **fields):
        its_offer = offer(target, name=(worker := uuid.uuid4().hex)).model_copy(update=fields)
        workers.register(site.database, worker, its_offer, 600)
        return worker

    yield register
    for job in sent(site):
        queue.cancel(site.database, job.id)
    with site.database.write() as connection:
        connection.execute(schema.workers.delete())


@pytest.fixture
def form(site, join, model):
    """The form of a project that exists, with a model and a target."""
    site.worker = join(CPU)
    site.store("first", {"onnxruntime:cuda": result()})
    site.open("/ui/submit")
    site.page.locator("[name=model]").set_input_files(model)
    site.page.get_by_label(CPU).check()
    return site.page


def sent(site):
    found = jobs.page(site.database, jobs.JobFilter(projects=[site.project]), None, 50).jobs
    return [jobs.get(site.database, job.id) for job in found if job.name != "first"]


def submit(page):
    page.get_by_role("button", name="Submit the job").click()


def click_again(page, box):
    """The second click of a double click, slow enough for the page to have changed, and then a single one."""
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    for count in (2, 1):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
    poll(page)


def test_a_second_click_does_not_undo_the_first(site, join, model):
    page, worker = site.page, join(NPU)
    stored = {"filename": "net.onnx", "sha256": site.service.blobs.add([model.read_bytes()])}
    page.goto(f"/ui/jobs/{queue_job(site.database, 'm', [NPU], project=site.project, model=stored)}")
    box = page.get_by_role("button", name="Cancel").bounding_box()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("button", name="Rerun")).to_be_visible()
    click_again(page, box)
    assert [job.state for job in sent(site)] == ["cancelled"]
    with page.expect_navigation():
        page.get_by_role("button", name="Rerun").dblclick()
    assert len(sent(site)) == 2

    site.open("/ui/fleet")
    box = page.get_by_role("button", name="Drain").bounding_box()
    page.get_by_role("button", name="Drain").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    click_again(page, box)
    assert workers.list_all(site.database, worker)[0].drained


def test_one_job_comes_of_two_clicks_and_of_a_lost_answer(site, form):
    form.set_viewport_size({"width": 360, "height": 640})
    form.route("**/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    form.route("**/ui/submit*", lambda route: route.fulfill(status=503))
    submit(form)
    expect(form.locator("#refusal")).to_contain_text("unreachable")
    button = form.get_by_role("button", name="Submit the job").bounding_box()
    assert button["y"] + button["height"] <= form.locator(".notices").bounding_box()["y"]
    form.unroute_all()
    form.evaluate("dispatchEvent(new Event('pollnow'))")
    expect(form.locator("#refusal")).to_be_hidden()

    held = []
    form.route("**/ui/jobs/*", lambda route: held.append(route))
    # While the next page loads, this one still takes clicks.
    again = "setInterval(() => document.querySelector('#submit .primary').click(), 20)"
    with form.expect_request("**/ui/jobs/*"):
        form.evaluate(again)
    form.wait_for_timeout(300)
    held[0].continue_()
    expect(form.locator("#verdict")).to_be_visible()
    assert len(sent(site)) == 1
    form.problems[:] = [one for one in form.problems if "ERR_FAILED" not in one and "503" not in one]


def test_a_ticked_target_outlasts_its_worker_and_back_restores_everything(site, form, join, model):
    other = join(NPU)
    poll(form)
    form.get_by_label(NPU).check()
    workers.remove(site.database, other)
    workers.drain(site.database, site.worker)
    poll(form)
    expect(form.locator(".targets .away")).to_contain_text(NPU)
    expect(form.locator(".targets .absence")).to_contain_text("drained")
    form.get_by_text("What it was converted from").click()
    form.get_by_role("button", name="Add the model").click()
    for field, name in zip(form.get_by_label("Original").all(), ("Abs", "Relu"), strict=True):
        field.set_input_files(models.save(model.with_name(f"{name}.onnx"), GRAPH.replace("Neg", name)))
    form.get_by_text("Inputs, limits and labels").click()
    typed = {"linf": "0.25 y = 1", "branch": "main ", "label": "a=1, note=two words b=2;c=3", "shape": "a=3,2 b=5x2"}
    for name, text in (typed | {"target": "mnn:cpu,threads=2, onnx:cpu"}).items():
        form.locator(f".fields [name={name}]").fill(text)
    submit(form)
    expect(form.locator("#verdict")).to_be_visible()
    join("mnn:vulkan")
    form.go_back()
    expect(form.locator("[name=linf]")).to_be_visible()
    submit(form)
    expect(form.locator("#verdict")).to_be_visible()
    again, first = sent(site)
    assert (again.spec, first.spec.rule.outputs["y"].linf) == (first.spec, 1)
    assert first.spec.targets == [CPU, NPU, "mnn:cpu,threads=2", "onnx:cpu"]
    assert (first.branch, first.labels) == ("main", {"a": "1", "note": "two words", "b": "2;c=3"})
    assert (first.spec.shapes, first.spec.rule.linf, len(first.spec.originals)) == ({"a": [3, 2], "b": [5, 2]}, 0.25, 2)


def test_a_refusal_speaks_of_the_form_and_of_a_file_that_has_changed(site, form, model):
    names = form.locator("#submit input").evaluate_all("all => all.map(one => one.name)")
    assert set(names) - {"target"} == FLAGS.keys() - {"target"}
    form.get_by_text("All other options").click()
    form.locator("[name=context]").fill("64")
    submit(form)
    expect(form.locator("#refusal")).to_contain_text("“Context” needs “A data set")
    expect(form.locator("[name=generate]")).to_be_visible()
    assert "422" in form.problems.pop()
    form.locator("[name=context]").fill("")
    models.two_outputs(model)
    os.utime(model, (2e9, 2e9))
    submit(form)
    expect(form.locator("#refusal")).to_contain_text("net.onnx has changed")
    form.locator("[name=model]").set_input_files(model)
    submit(form)
    expect(form.locator("#verdict")).to_be_visible()
    assert len(sent(site)) == 1


def test_the_fleet_counts_by_pool_and_keeps_a_trace(site, join):
    page, (away, gone, _) = site.page, [join(NPU), join(NPU), join(NPU, pool="a")]
    queue_job(site.database, "m", [f"{NPU},pool=a", f"{NPU},pool=b"], project=site.project)
    workers.drain(site.database, away)
    workers.remove(site.database, gone)
    with site.database.write() as connection:
        silent = update(schema.workers).where(schema.workers.c.id == away)
        connection.execute(silent.values(online_until=schema.workers.c.started_at))
    site.open("/ui/fleet")
    expect(page.locator("#queues [data-label=Workers]")).to_have_text(["1", "none", "1"])
    expect(page.locator(f"#worker-{away} td").first.locator(".badge")).to_have_text(["offline", "drained"])
    expect(page.locator(f"#departed #worker-{gone} .badge")).to_have_text("shut down")
