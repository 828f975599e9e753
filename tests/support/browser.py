"""The dashboard in a real Chromium, which can reach nothing but loopback."""

from contextlib import closing, contextmanager

import pytest

from normcheck.runtimes.onnxruntime import chromium
from normcheck_api.store.database import Database

_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
_FLAGS.append(f"--disable-features={chromium.FEATURES_OFF}")


@contextmanager
def browsing():
    api = pytest.importorskip("playwright.sync_api")
    program = chromium.program() or pytest.skip("Chromium is not installed")
    api.expect.set_options(timeout=120_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@contextmanager
def visiting(browser, url, **options):
    """A page that must end with no error, and with no request to anywhere else. `page.problems` has them so far."""
    options.setdefault("reduced_motion", "reduce")  # a spinner keeps a core busy
    with browser.new_context(base_url=url, permissions=["clipboard-read"], **options) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.problems = problems = []
        page.on("console", lambda entry: entry.type in ("error", "warning") and problems.append(entry.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("dialog", lambda dialog: (problems.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or problems.append(request.url))
        yield page
        assert problems == []


def database_of(lab):
    return closing(Database(lab.folder / "data" / "normcheck.db"))


def poll(page):
    """Poll now, and give the answer."""
    with page.expect_response(lambda response: response.request.resource_type == "fetch") as answer:
        page.evaluate("dispatchEvent(new Event('pollnow'))")
    return answer.value


def charts_drawn(page):
    for chart in page.locator("[data-figure]").all():
        chart.locator(".main-svg").first.wait_for()
