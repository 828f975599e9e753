import socket
import threading
import uuid
from contextlib import closing

import pytest
import uvicorn

from normcheck_api.app import create_app
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from support.browser import browsing, visiting
from support.running import eventually
from support.stored import store_job


# Not for the session: while Playwright is open, no other test could run an event loop in this thread.
@pytest.fixture(scope="module")
def browser():
    with browsing() as opened:
        yield opened


class Site:
    """One test's view of a shared service: a project of its own, and a page in it."""

    def __init__(self, service, url, page):
        self.service, self.database, self.url, self.page = service, service.database, url, page
        self.project = uuid.uuid4().hex[:8]

    def store(self, name, results, **fields):
        return store_job(self.database, name, results, project=self.project, **fields)

    def open(self, path="/"):
        self.page.goto(f"{path}{'&' if '?' in path else '?'}project={self.project}")

    def follow(self, locator):
        with self.page.expect_navigation():
            locator.click()


@pytest.fixture(scope="module")
def service(tmp_path_factory, postgres):
    """The API on Postgres, in a thread, with no workers."""
    settings = Settings(data_dir=tmp_path_factory.mktemp("site"), database_url=postgres())
    with closing(Service.open(settings)) as service, socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield service, f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def tab(browser, service):
    """Tests share it, since a new one would load and compile Plotly anew."""
    with visiting(browser, service[1]) as page:
        yield page


@pytest.fixture
def site(service, tab):
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield Site(*service, tab)
    tab.unroute_all()
    tab.goto("about:blank")
    problems, tab.problems[:] = list(tab.problems), []
    assert problems == []
