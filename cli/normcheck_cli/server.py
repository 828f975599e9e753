"""The API under uvicorn, in a thread, with local workers when it has no broker."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import uvicorn

from normcheck.client import Client
from normcheck.errors import InputError, ServiceError
from normcheck.execute.devices import probe_devices
from normcheck.schema.broker import IN_MEMORY
from normcheck_api.access.guard import is_loopback
from normcheck_api.app import create_app
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_workers.offers import NativeCode, make_offers
from normcheck_workers.worker_group import WorkerGroup


@dataclass(frozen=True)
class Running:
    url: str
    checks: list[Callable[[], bool]]

    def until_interrupted(self) -> None:
        try:
            while all(check() for check in self.checks):
                time.sleep(0.2)
        except KeyboardInterrupt:
            return
        raise ServiceError("a part of the service stopped; its log is above.")


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}: {error.strerror}. Choose another --host or --port.") from None
    except TypeError:  # a name that cannot be encoded
        raise InputError(f"--host takes an address or a host's name, not {host!r}.") from None


@contextmanager
def serving(settings: Settings, listener: socket.socket, code: NativeCode | None = None) -> Iterator[Running]:
    code = code or NativeCode()
    host, port = listener.getsockname()[:2]
    # asyncio does this only for sockets that it made itself. Without it, each answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with ExitStack() as stack:
        stack.enter_context(listener)
        service = stack.enter_context(closing(Service.open(settings)))
        if not (service.authenticator.needs_token() or is_loopback(host)):
            raise InputError(
                f"the service has no token, so it binds only loopback, not {host}. Set NORMCHECK_ADMIN_TOKEN to "
                "a secret, such as one from `openssl rand -hex 24`, or use --host 127.0.0.1."
            )
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        found = probe_devices() if settings.embedded else []
        offers = make_offers(found, code) if found else []
        server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, timeout_graceful_shutdown=3))
        thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
        running = Running(f"http://{f'[{host}]' if ':' in host else host}:{port}", [thread.is_alive])
        thread.start()
        stack.callback(thread.join, 10)
        stack.callback(setattr, server, "should_exit", True)
        if found:
            client = stack.enter_context(Client(running.url, service.authenticator.local_secret()))
            workers = WorkerGroup(offers, client, service.blobs.lend, code, IN_MEMORY)
            stack.callback(workers.stop, finish_runs=False)
            workers.start()
            workers.await_boards(found, partial(make_offers, code=code))
            running.checks.append(workers.is_whole)
        yield running
