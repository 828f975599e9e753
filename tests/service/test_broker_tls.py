"""`rediss://` against a real Redis with TLS."""

import subprocess
from contextlib import closing

import pytest
import redis
from kombu import pools

from normcheck.errors import InputError
from normcheck_api.dispatch import Dispatcher
from support.servers import Process, free_port, program


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    """Gives the port and a client of a server whose certificate is for 127.0.0.1, and the folder of two CAs."""
    folder, port = tmp_path_factory.mktemp("tls"), free_port()
    for name in ("own", "other"):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{name}.key"]
        names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
        command = [program("openssl"), "req", "-x509", *key, *names, "-out", f"{name}.pem"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    flags = ["--port", 0, "--tls-port", port, "--tls-cert-file", "own.pem", "--tls-key-file", "own.key"]
    flags += ["--tls-auth-clients", "no", "--bind", "127.0.0.1", "--save", "", "--requirepass", "secret"]
    server = Process([program("redis-server"), *flags], folder / "log", cwd=folder)
    with redis.Redis("127.0.0.1", port, password="secret", ssl=True, ssl_ca_certs=str(folder / "own.pem")) as client:
        try:
            server.until(client.ping)
            yield port, client, folder
        finally:
            server.stop()


@pytest.mark.parametrize(
    ("host", "query", "ca", "is_trusted"),
    [
        ("127.0.0.1", "", None, False),
        ("127.0.0.1", "", "other", False),
        ("localhost", "", "own", False),
        ("127.0.0.1", "?ssl_check_hostname=false", None, False),
        ("127.0.0.1", "", "own", True),
        ("localhost", "?ssl_check_hostname=false", "own", True),
        ("127.0.0.1", "?ssl_cert_reqs=CERT_NONE", None, True),
    ],
)
def test_the_password_goes_only_to_a_trusted_server(broker, host, query, ca, is_trusted, monkeypatch, caplog):
    port, client, folder = broker
    if ca:
        monkeypatch.setenv("NORMCHECK_BROKER_CA_FILE", str(folder / f"{ca}.pem"))
    pools.reset()  # kombu keeps one pool for each address, whatever its TLS settings
    client.flushall()
    client.config_resetstat()
    with closing(Dispatcher(f"rediss://:secret@{host}:{port}/0{query}")) as dispatcher:
        assert dispatcher.is_reachable() == is_trusted
        dispatcher.wake(["queue"])
    has_logged_in = not {"cmdstat_auth", "cmdstat_hello"}.isdisjoint(client.info("commandstats"))
    assert (client.llen("queue"), has_logged_in) == (is_trusted, is_trusted)
    assert ("NORMCHECK_BROKER_CA_FILE" in caplog.text) != is_trusted


@pytest.mark.parametrize(
    ("url", "ca"),
    [
        ("rediss://127.0.0.1/0", "absent"),
        ("rediss://127.0.0.1/0", "own.key"),
        ("redis://127.0.0.1/0", "own.pem"),
        ("rediss://127.0.0.1/0?ssl_cert_reqs=no", "own.pem"),
    ],
)
def test_bad_settings_are_refused(broker, url, ca, monkeypatch):
    monkeypatch.setenv("NORMCHECK_BROKER_CA_FILE", str(broker[2] / ca))
    with pytest.raises(InputError, match="NORMCHECK_BROKER_"):
        Dispatcher(url)
