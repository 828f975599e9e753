"""One page in a headless Chromium, and the loopback server that is all it can reach."""

import os
import secrets
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from normcheck.runtimes.base import UnavailableError

_SETTING = "NORMCHECK_CHROMIUM"
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
# This replaces Playwright's list. The first three use the network, and the rest start renderers that compete for time.
FEATURES_OFF = (
    "MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,InitialWebUI,PreloadTopChromeWebUI,"
    "SpareRendererForSitePerProcess,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,WebUIOmniboxPopup"
)
_ON_VULKAN = ("--enable-features=Vulkan", "--use-angle=vulkan", "--disable-vulkan-surface")
_FLAGS = [
    "--enable-unsafe-webgpu",
    # Without it the adapter's name is withheld.
    "--enable-webgpu-developer-features",
    # A headless browser otherwise stays on SwiftShader beside a real GPU.
    "--enable-gpu",
    *(_ON_VULKAN if sys.platform == "linux" else ()),
    "--disable-background-networking",
    "--disable-component-update",
    f"--disable-features={FEATURES_OFF}",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]
_HEADERS = {
    # An isolated page's clock ticks in 5 microseconds, and another's in 100.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    "Cache-Control": "no-store",
}
_TYPES = {".html": "text/html", ".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}


def program() -> Path | None:
    chosen = os.environ.get(_SETTING)
    found = next(filter(None, map(shutil.which, [str(Path(chosen).expanduser())] if chosen else _PROGRAMS)), None)
    return Path(found).absolute() if found else None


def environment() -> dict[str, str]:
    chosen = os.environ.get(_SETTING)
    return {_SETTING: str(program() or chosen)} if chosen else {}


class Page:
    """A browser page that lasts as long as the process.

    The page gets `files` by name, and what it puts is added to them.
    """

    def __init__(self, script: Path, files: dict[str, Path]) -> None:
        from playwright.sync_api import Error, sync_playwright

        browser = program()
        if browser is None:
            chosen = os.environ.get(_SETTING)
            raise UnavailableError(
                f"{_SETTING} is {chosen}, which is not a program; point it at Chromium"
                if chosen
                else f"no Chromium is on PATH; install it, or name it in {_SETTING}"
            )
        index = b'<!doctype html><link rel="icon" href="data:,"><script type="module" src="page.js"></script>'
        self.files: dict[str, Path | bytes] = {"index.html": index, "page.js": script, **files}
        address = _serve(self.files)
        # The profile then goes with the scratch folder, however this process ends.
        os.environ["TMPDIR"] = os.environ["CHROME_CONFIG_HOME"] = str(Path.cwd())
        try:
            # Chromium is driven over a pipe and exits when that closes, so it cannot outlive a killed process.
            started = sync_playwright().start().chromium.launch(executable_path=browser, args=_FLAGS)
            self._page = started.new_page()
            self._page.goto(f"{address}index.html", timeout=0)
        except Error as error:
            print(error.message)
            raise UnavailableError(f"{browser} does not start: {error.message.splitlines()[0]}") from None
        self.version = started.version

    def call(self, function: str, **arguments: object) -> Any:
        """Call a function of the page's script, and give its value.

        The script defines `answer`, which gives `{value}` or `{error}`, and its `log`.
        """
        from playwright.sync_api import Error

        try:
            reply = self._page.evaluate("request => answer(...request)", [function, arguments])
        except Error as error:
            # The runtime's process has died. An exception would pass for a refusal of the model.
            print(f"the browser crashed: {error.message}", flush=True)
            os._exit(1)
        for line in reply["log"]:
            print(line)
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["value"]


def _serve(files: dict[str, Path | bytes]) -> str:
    # The machine's other users can reach the port, and must not get the model from it.
    prefix = f"/{secrets.token_urlsafe()}/"

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            content = files.get(self.path.removeprefix(prefix))
            if content is None:
                self.send_error(404)
            elif isinstance(content, bytes):
                self._begin(len(content))
                self.wfile.write(content)
            else:
                self._begin(content.stat().st_size)
                with content.open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)

        def do_PUT(self) -> None:
            if self.path.startswith(prefix):
                files[self.path.removeprefix(prefix)] = self.rfile.read(int(self.headers["Content-Length"]))
                self._begin(0)
            else:
                self.send_error(404)

        def _begin(self, size: int) -> None:
            self.send_response(200)
            kind = _TYPES.get(Path(self.path).suffix, "application/octet-stream")
            for name, value in {**_HEADERS, "Content-Type": kind, "Content-Length": str(size)}.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *arguments: object) -> None:
            """Log nothing. Each timed call makes a request, and they would fill the run's log."""

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}{prefix}"
