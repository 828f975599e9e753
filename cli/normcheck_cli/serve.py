"""The `serve` and `migrate` commands."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError

from normcheck.errors import InputError
from normcheck.startup import importing
from normcheck_cli.logs import log_to_stderr
from normcheck_cli.policy import AllowUploadedCode, InstalledOps, native_code
from normcheck_cli.terminal import say

if TYPE_CHECKING:
    from normcheck_api.settings import Settings

DEFAULT_PORT = 8000
DataDir = Annotated[Path | None, typer.Option(metavar="DIR", help="Where blobs and the SQLite database are kept.")]


def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but a loopback address needs tokens.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = DEFAULT_PORT,
    data_dir: DataDir = None,
    custom_op: InstalledOps = None,
    allow_uploaded_code: AllowUploadedCode = False,
) -> None:
    """Run the service: on SQLite with local workers, or on NORMCHECK_DATABASE_URL and NORMCHECK_BROKER_URL."""
    with importing():
        from normcheck_cli.server import listen, serving

    log_to_stderr()
    settings = read_settings(**({"data_dir": data_dir} if data_dir else {}))
    if (custom_op or allow_uploaded_code) and not settings.embedded:
        raise InputError("this service has no workers of its own. Give the flags on native code to `normcheck worker`.")
    with serving(settings, listen(host, port), native_code(custom_op, allow_uploaded_code)) as running:
        workers = "local workers" if settings.embedded else "no workers of its own"
        everywhere = " and on every other address" if host in ("", "0.0.0.0", "::") else ""
        say(f"normcheck is serving at {running.url}{everywhere} with {workers}; data in {settings.data_dir}")
        running.until_interrupted()


def migrate(data_dir: DataDir = None) -> None:
    """Bring the database up to this version, as `serve` does when it starts."""
    with importing():
        from normcheck_api.store.database import Database

    settings = read_settings(**({"data_dir": data_dir} if data_dir else {}))
    if not settings.database_url:
        settings.data_dir.mkdir(parents=True, exist_ok=True)
    with closing(Database(settings.database_url or settings.data_dir / "normcheck.db")) as database:
        database.migrate()
    say("The database is up to date.")


def read_settings(**given: Any) -> "Settings":
    from normcheck_api.settings import Settings

    try:
        return Settings(**given)
    except ValidationError as error:
        problems = (
            f"NORMCHECK_{str(each['loc'][0]).upper()}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        )
        raise InputError("; ".join(problems)) from None
