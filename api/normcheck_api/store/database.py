"""Connections, transactions, the clock and migration, for Postgres and SQLite alike."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from datetime import datetime
from functools import cache
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, ColumnElement, Connection, Select, Table, event, func, select, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from normcheck.client import OutageError
from normcheck.errors import InputError
from normcheck_api.store.schema import Moment

_MIGRATION_LOCK = 0x6E6F726D  # any number that no other user of the database locks
# A process that is paused inside a transaction keeps its locks. Postgres ends its session after this long.
IDLE_SECONDS = 10.0
# Whoever meets such a lock gives up sooner, so that waiting requests do not use up the connections.
LOCK_SECONDS = 3.0
_LONG_IDLE_SECONDS = 600
# Postgres does not count a session as idle in the middle of a batch of statements, or of an answer.
_END_STALLED = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user
      AND application_name = current_setting('application_name')
      AND state = 'active' AND wait_event IN ('ClientRead', 'ClientWrite') AND backend_xid IS NOT NULL
      AND state_change < clock_timestamp() - make_interval(secs => :seconds)
""")


class DatabaseDownError(OutageError):
    pass


class DatabaseFullError(DatabaseDownError):
    pass


class Database:
    def __init__(self, url: str | Path) -> None:
        """Connect to Postgres by its URL, or to an SQLite file by its path."""
        try:
            parsed = URL.create("sqlite", database=str(url)) if isinstance(url, Path) else sqlalchemy.make_url(url)
        except (ArgumentError, ValueError):
            parsed = None
        backend = parsed and parsed.get_backend_name()
        # The rest of the password would be taken for the host, which errors name.
        if parsed and "@" in (parsed.host or ""):
            raise InputError("write each @ in the password of NORMCHECK_DATABASE_URL as %40.")
        if parsed and backend in ("postgres", "postgresql"):
            self.engine = sqlalchemy.create_engine(
                parsed.set(drivername="postgresql+psycopg"),
                pool_pre_ping=True,
                # Connections beyond the pool are closed on return, so a burst would make Postgres fork for each.
                pool_size=20,
                max_overflow=0,
                # A server that vanishes without a word is otherwise waited for for a quarter of an hour or more.
                connect_args={"connect_timeout": 5, "keepalives_idle": 10, "tcp_user_timeout": 30_000}
                | {"fallback_application_name": "normcheck"},
            )
            event.listen(self.engine, "connect", _prepare_postgres)
        elif parsed and backend == "sqlite" and parsed.database not in (None, "", ":memory:"):
            self.engine = sqlalchemy.create_engine(parsed, connect_args={"timeout": 30})
            event.listen(self.engine, "connect", _prepare_sqlite)
        else:
            raise InputError("NORMCHECK_DATABASE_URL must be like postgresql://user:password@host/name.")
        self._sqlite = backend == "sqlite"
        self._snapshot: Connection | None = None

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._connect() as connection, connection.begin():
            if self._sqlite:
                # SQLite locks no rows. Taking its one write lock first does the same job.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Open a connection for reading. All queries see one moment, so that a job and its runs agree."""
        if self._snapshot:
            yield self._snapshot
            return
        with self._connect() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator["Database"]:
        """Give a view of the database for many reads in one thread.

        They share one moment, and the cost of one connection.
        """
        with self.read() as connection:
            allow_long_pauses(connection)
            pinned = copy(self)
            pinned._snapshot = connection
            yield pinned

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        try:
            with self.engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            # A session that Postgres has ended for being idle gives an error of another class.
            if not (isinstance(error, OperationalError | InterfaceError) or error.connection_invalidated):
                raise
            if getattr(error.orig, "sqlstate", getattr(error.orig, "sqlite_errorname", "")) in ("53100", "SQLITE_FULL"):
                raise DatabaseFullError("the disk of the service's database is full.") from error
            raise DatabaseDownError(f"the database does not answer: {str(error.orig).splitlines()[0]}") from error
        except sqlalchemy.exc.TimeoutError as error:
            raise DatabaseDownError("every connection to the database is busy") from error

    def ping(self) -> None:
        with self.read() as connection:
            now(connection)

    def end_stalled_sessions(self) -> None:
        """End the sessions of API processes that hold locks and have stopped in the middle of a statement."""
        if not self._sqlite:
            with self.read() as connection:
                connection.execute(_END_STALLED, {"seconds": IDLE_SECONDS})

    def migrate(self, then: Callable[[Connection], None] = lambda connection: None) -> None:
        """Bring the tables up to date. `then` runs in the same transaction, to fill those that others imply."""
        with as_file(files("normcheck_migrations")) as folder, self.write() as connection:
            allow_long_pauses(connection)
            if not self._sqlite:
                # Another process's migration may take any time.
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(folder).replace("%", "%%"))
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise InputError(f"the database belongs to a newer normcheck or another program: {error}") from None
            then(connection)

    def close(self) -> None:
        self.engine.dispose()


def allow_long_pauses(connection: Connection) -> None:
    """Let this transaction do slow work between its statements. It must hold no lock that runs or heartbeats need."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{_LONG_IDLE_SECONDS}s'")


def plan_anew(connection: Connection) -> None:
    """Plan this transaction's queries for their own values. A plan kept from other values may read every job."""
    if connection.dialect.name != "sqlite":
        connection.exec_driver_sql("SET LOCAL plan_cache_mode = force_custom_plan")


def try_lock(connection: Connection, kind: int, number: int = 0) -> bool:
    """Take a lock that stands for no row, until the transaction ends. False if another has it.

    SQLite has one writer at a time, and so needs none.
    """
    if connection.dialect.name == "sqlite":
        return True
    return bool(connection.scalar(select(func.pg_try_advisory_xact_lock(kind, number % 2**31))))


def wait_for_lock(connection: Connection, name: str) -> None:
    """Take a lock of this kind by a name, and wait for it if need be."""
    if connection.dialect.name != "sqlite":
        connection.execute(select(func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))


def upsert(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """Begin an INSERT that can take an ON CONFLICT clause, which SQLAlchemy has only for each dialect."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def now(connection: Connection) -> datetime:
    return connection.execute(_read_clock(connection.dialect.name)).scalar_one()


@cache
def _read_clock(dialect: str) -> Select[datetime]:
    return select(clock(dialect))


def clock(dialect: str) -> ColumnElement[datetime]:
    """The database's clock, which every API process shares."""
    if dialect == "sqlite":
        # With six decimals, as SQLAlchemy writes them: SQLite compares times as text.
        return func.strftime("%Y-%m-%d %H:%M:%f000", "now", type_=Moment)
    return func.clock_timestamp(type_=Moment)


def _prepare_postgres(connection: Any, record: object) -> None:
    # These are not among the options of the connection, which would replace any that the URL has.
    for name, seconds in (("idle_in_transaction_session_timeout", IDLE_SECONDS), ("lock_timeout", LOCK_SECONDS)):
        connection.execute(f"SET {name} = {round(seconds * 1000)}")
    connection.commit()


def _prepare_sqlite(connection: Any, record: object) -> None:
    connection.isolation_level = None  # transactions are begun above, not by the driver
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA foreign_keys=ON")
