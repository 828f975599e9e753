"""A web server on loopback that answers what a test tells it to."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """A page is bytes, a URL to redirect to, or (status, bytes, promised length)."""
        page = self.server.pages.get(self.path.partition("?")[0], (404, b"no", 2))
        if isinstance(page, str):
            status, body, headers = 302, b"", {"Location": page}
        elif isinstance(page, bytes):
            etag = f'"{hashlib.sha256(page).hexdigest()}"'
            status, body = (304, b"") if self.headers["If-None-Match"] == etag else (200, page)
            headers = {"ETag": etag}
        else:
            status, body, headers = page[0], page[1], {"Content-Length": page[2]}
        self.server.answers.append(status)
        self.server.logins.append(self.headers["Authorization"])
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.answers, server.url = {}, [], f"http://127.0.0.1:{server.server_port}"
        server.logins = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
