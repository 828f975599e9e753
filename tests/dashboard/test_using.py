"""The dashboard as its users drive it, on a service with tokens and real workers."""

import zipfile

import httpx
import pytest
from playwright.sync_api import expect

from normcheck_api.access.guard import COOKIE
from support import models
from support.browser import charts_drawn, database_of, poll, visiting
from support.running import eventually, is_gone, pids_in
from support.servers import Lab, bearer
from support.stored import queue_job, result, store_job

ADMIN = "an-admin-token-for-the-tests"
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    const drop = new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true});
    document.querySelector(".drop").dispatchEvent(drop);
}"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("dashboard"), admin_token=ADMIN) as lab:
        lab.start_api()
        lab.model = models.two_outputs(lab.folder / "m.onnx")
        yield lab


@pytest.fixture
def page(browser, lab):
    with visiting(browser, lab.url) as page:
        yield page


def sign_in(page, token, path):
    page.goto(path)
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def test_a_dropped_model_is_watched_to_its_end_with_no_reload(page, lab, pid_dir):
    sign_in(page, lab.token("submit"), "/ui/submit")
    page.evaluate(DROP, ["dropped.onnx", list(lab.model.read_bytes())])
    page.get_by_role("button", name="Submit the job").click()
    expect(page.locator("#refusal")).to_contain_text("target")
    # The only worker is kept busy, so the job is sure to be seen before it starts.
    blocker = lab.submit(lab.model, "faulty:cpu,fault=hangs")
    eventually(lambda: pids_in(pid_dir), 120)
    page.get_by_label("openvino:cpu").check()
    page.get_by_role("button", name="Submit the job").click()
    expect(page.locator("#verdict h2")).to_have_text("Queued")
    page.evaluate("window.neverReloaded = true")
    page.get_by_role("link", name="History").last.focus()
    lab.http.post(f"/jobs/{blocker['id']}/cancel")

    expect(page.locator("#verdict h2")).to_have_text("Pass")
    expect(page.locator("#calls .bars")).to_be_visible()
    expect(page.get_by_role("link", name="History").last).to_be_focused()
    assert page.evaluate("window.neverReloaded")
    assert page.title().startswith("pass: dropped.onnx")


def test_the_switch_chooses_a_project_and_links_and_filters_keep_it(page, lab):
    odd = "b/<i>&co"
    with database_of(lab) as database:
        for project in ("a", odd, "hidden"):
            store_job(database, f"model of {project}", {"onnxruntime:cuda": result()}, project=project)
    wanted = {"name": "two", "role": "submit", "projects": ["a", odd]}
    sign_in(page, lab.http.post("/tokens", json=wanted).json()["secret"], "/")
    expect(page.locator("#matrix tbody th")).to_have_text(["model of a"])
    page.locator("#switch summary").click()
    expect(page.locator("#switch a")).to_have_text(["a", odd])
    page.locator("#switch a").last.click()
    expect(page.locator("#matrix tbody th")).to_have_text([f"model of {odd}"])
    for step in (
        page.locator("a.cell"),
        page.get_by_role("link", name="Jobs"),
        page.get_by_role("button", name="Filter"),
    ):
        with page.expect_navigation():
            step.click()
    expect(page.locator("#list tbody th")).to_have_text([f"model of {odd}"])
    page.get_by_role("link", name="Submit").click()
    expect(page.locator("[name=project]")).to_have_value(odd)


def test_a_chain_is_submitted_in_the_order_of_its_rows(page, lab):
    import openvino

    model, truth = (models.scaled(lab.folder / name / "model.onnx", factor) for name, factor in (("a", 2), ("b", 1)))
    openvino.save_model(openvino.convert_model(model), lab.folder / "ir.xml")
    sign_in(page, ADMIN, "/ui/submit")
    page.locator("[name=model]").set_input_files(model)
    page.get_by_label("openvino:cpu").check()
    page.get_by_text("Inputs, limits and labels").click()
    page.locator("[name=external_data]").set_input_files(f"{model}.data")
    page.get_by_text("What it was converted from").click()
    rows = page.locator("#originals li")
    rows.last.get_by_label("Original").set_input_files(lab.folder / "ir.xml")
    rows.last.get_by_label("second file").set_input_files(lab.folder / "ir.bin")
    page.get_by_role("button", name="Add the model").click()
    rows.last.get_by_label("external data").set_input_files(f"{truth}.data")
    page.get_by_role("button", name="Submit the job").click()
    expect(page.locator("#refusal")).to_contain_text("not its model")
    rows.last.get_by_label("Original").set_input_files(truth)
    poll(page)
    page.get_by_role("button", name="Submit the job").click()
    expect(page.locator("#steps li b")).to_have_text(["model.onnx (step 1)", "ir.xml", "model.onnx", "openvino:cpu"])
    lab.http.post(f"/jobs/{page.url.rpartition('/')[2]}/cancel").raise_for_status()


def test_a_refused_model_says_why_and_keeps_the_form(page):
    sign_in(page, ADMIN, "/ui/submit")
    page.locator("[name=model]").set_input_files({"name": "broken.onnx", "mimeType": "", "buffer": b"no model"})
    page.get_by_label("openvino:cpu").check()
    page.get_by_role("button", name="Submit the job").click()
    expect(page.locator("#refusal")).to_contain_text("broken.onnx")
    expect(page.get_by_label("openvino:cpu")).to_be_checked()
    assert "422" in page.problems.pop()


def test_a_job_is_cancelled_and_run_again(page, lab, pid_dir):
    job = lab.submit(lab.model, "faulty:cpu,fault=hangs", seed=2**62 + 1)
    [pid] = eventually(lambda: pids_in(pid_dir), 120)
    sign_in(page, ADMIN, f"/ui/jobs/{job['id']}")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#verdict h2")).to_have_text("Cancelled")
    eventually(lambda: is_gone(pid))
    with page.expect_navigation():
        page.get_by_role("button", name="Rerun").click()
    again = lab.get({"id": page.url.rpartition("/")[2]})
    lab.http.post(f"/jobs/{again['id']}/cancel")
    assert again["id"] != job["id"]
    assert again["spec"] == job["spec"]


def test_a_real_faults_diagnosis_is_reached_from_the_matrix(page, lab):
    from normcheck_cli.demo_models import upscaler

    job = lab.finished(lab.submit(upscaler(lab.folder, "cubic"), "openvino:cpu"))
    sign_in(page, ADMIN, "/")
    page.locator("#matrix").get_by_role("link", name="mismatch").click()
    expect(page.locator("#verdict")).to_contain_text("'upscale'")
    expect(page.locator("#node-errors .annotation")).to_have_text("culprit: upscale")
    expect(page.locator("#errors-1")).to_contain_text(str(job["runs"][0]["checks"][1]["outputs"][0]["worst"]["index"]))
    charts_drawn(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the reproducer").click()
    assert any(name.endswith("model.onnx") for name in zipfile.ZipFile(download.value.path()).namelist())
    page.locator("#diagnosis").get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == job["runs"][0]["diagnosis"]["command"]


def test_signing_in_and_out(page, lab):
    sign_in(page, "not-a-token", "/ui/fleet")
    expect(page.get_by_role("alert")).to_contain_text("unknown")
    sign_in(page, lab.token("worker"), "/ui/fleet")
    expect(page.get_by_role("alert")).to_contain_text("worker")
    assert page.context.cookies() == []

    sign_in(page, ADMIN, "/ui/fleet")
    expect(page.get_by_role("button", name="Drain").first).to_be_visible()
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], page.evaluate("document.cookie")) == (True, "Lax", "")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.context.cookies() == []


def test_a_reader_changes_nothing_and_is_signed_out_when_revoked(page, lab):
    job = lab.submit(lab.model, "openvino:npu", queue_timeout=0)
    token = lab.http.post("/tokens", json={"name": "wall", "role": "read"}).json()
    sign_in(page, token["secret"], f"/ui/jobs/{job['id']}")
    assert page.locator(".actions button").count() == 0
    for path in (f"/ui/jobs/{job['id']}/rerun", f"/jobs/{job['id']}/cancel", "/jobs"):
        assert page.request.post(path, headers={"Origin": lab.url}).status == 403
    page.goto("/ui/submit")
    expect(page.locator("main")).to_contain_text("read")
    assert page.locator("main form").count() == 0
    page.goto("/ui/fleet")
    assert page.locator("main button").count() == 0
    lab.http.delete(f"/tokens/{token['id']}")
    expect(page.get_by_label("Token")).to_be_visible()
    assert "401" in page.problems.pop()


def test_another_sites_page_cannot_post_with_the_cookie(browser, lab, web):
    job = lab.submit(lab.model, "openvino:npu", queue_timeout=0)
    # Another port of the same host is the hard case: SameSite lets the cookie through.
    form = f'<form method="post" action="{lab.url}/ui/jobs/{job["id"]}/rerun"><button>Go</button></form>'
    web.pages["/"] = b"<!doctype html>" + form.encode()
    with browser.new_page(base_url=lab.url) as page:
        sign_in(page, ADMIN, "/")
        page.goto(web.url)
        with page.expect_navigation() as posted:
            page.get_by_role("button").click()
        assert COOKIE in posted.value.request.all_headers()["cookie"]
        assert posted.value.status == 403


@pytest.mark.parametrize(
    "then", ["//example.invalid", "/\\example.invalid", "/\t/example.invalid", "https://x.invalid"]
)
def test_signing_in_leads_only_to_the_services_own_pages(lab, then):
    answer = httpx.post(f"{lab.url}/sign-in", data={"token": ADMIN, "next": then}, trust_env=False)
    assert (answer.status_code, answer.headers["location"]) == (303, "/")


def test_cancel_is_offered_only_to_the_sender(page, lab):
    token = lab.token("submit")
    with database_of(lab) as database:
        before_tokens = queue_job(database, "old", ["openvino:npu"])
    own = lab.submit(lab.model, "openvino:npu", headers=bearer(token))["id"]
    sign_in(page, token, "/")
    for job, allowed in ((before_tokens, False), (own, True)):
        page.goto(f"/ui/jobs/{job}")
        assert page.get_by_role("button", name="Cancel").count() == allowed
        assert lab.http.post(f"/jobs/{job}/cancel", headers=bearer(token)).status_code == (200 if allowed else 403)
