"""The tables as the code expects them. `normcheck_migrations` makes them, and a test compares the two."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    TypeDecorator,
    UniqueConstraint,
    exists,
    false,
    types,
)

from normcheck.schema.options import DEFAULT_PROJECT


class Text(TypeDecorator[str]):
    """A column of text. Postgres cannot hold NUL, and a tensor's name or a runtime's message can."""

    impl = types.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and _without_nul(value)


class Searchable(TypeDecorator[Any]):
    """JSON that queries look into. Postgres stores a NUL in it, but then fails every query that does."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return _without_nul(value)

    def coerce_compared_value(self, op: Any, value: Any) -> Any:
        return self.impl.coerce_compared_value(op, value)


def _without_nul(value: Any) -> Any:
    if isinstance(value, dict):
        return {_without_nul(key): _without_nul(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_without_nul, value))
    return value.replace("\0", "\N{REPLACEMENT CHARACTER}") if isinstance(value, str) else value


class Count(TypeDecorator[int]):
    """A column for a number of things. A worker's report may hold any integer, and must be stored all the same."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: Dialect) -> int | None:
        return value and min(max(value, 0), 2**63 - 1)


class Moment(TypeDecorator[datetime]):
    """A column for a point in time, which is UTC both going in and coming out. SQLite keeps no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


# The states of a job or a run that has not ended.
OPEN = ("queued", "running")
NORMS = ("l1", "linf", "l2_rel", "cosine", "floors")
LATENCIES = ("load_ms", "prepare_ms", "first_ms", "p50_ms", "p90_ms", "p99_ms", "peak_memory_mb")
SPEEDS = ("first_token_ms", "tokens_per_s")
metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
        "ix": "%(table_name)s_%(column_0_N_name)s_idx",
    }
)


def _serial() -> Column[Any]:
    """Make the column that orders the rows. SQLite counts by itself only in a column of type INTEGER."""
    return Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


jobs = Table(
    "jobs",
    metadata,
    _serial(),
    Column("id", Text, nullable=False, unique=True),
    Column("state", Text, nullable=False),
    Column("verdict", Text),
    Column("name", Text, nullable=False),
    Column("branch", Text),
    Column("commit", Text),
    Column("model_sha256", Text, nullable=False),
    Column("reference", Text),
    Column("spec", JSON, nullable=False),
    Column("queue_timeout", Double, nullable=False),
    Column("idempotency_key", Text, unique=True),
    Column("created_at", Moment, nullable=False),
    Column("finished_at", Moment),
    Column("token_id", Text),
    Column("pruned_at", Moment),
    Column("project", Text, nullable=False, server_default=DEFAULT_PROJECT),
    Column("repository", Text),
    Column("dirty", Boolean, nullable=False, server_default=false()),
    # `store/commits.py` explains these two.
    Column("commit_order", BigInteger, nullable=False, server_default="0"),
    Column("committed_at", Double, nullable=False, server_default="0"),
    # Equal for jobs that try the same things. `store/jobs.py` says which count.
    Column("tried", Text, nullable=False, server_default=""),
    *(Index(None, column, "number") for column in ("state", "verdict", "name", "branch", "commit", "project")),
    Index(None, "name", "branch", "number"),
    Index(None, "project", "name", "branch", "commit_order"),
    Index(None, "project", "branch", "committed_at"),
)

projects = Table("projects", metadata, Column("name", Text, primary_key=True), Column("default_branch", Text))

# The models that each token has sent with no repository. `heir` is the repository whose jobs go on with their history.
unfiled = Table(
    "unfiled",
    metadata,
    Column("name", Text, primary_key=True),
    Column("token_id", Text, primary_key=True),
    Column("heir", Text),
)

job_labels = Table(
    "job_labels",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
    Index(None, "key", "value"),
)

runs = Table(
    "runs",
    metadata,
    _serial(),
    Column("id", Text, nullable=False, unique=True),
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False),
    Column("target", Text, nullable=False),
    # The capabilities that a worker must have, sorted, one a line.
    Column("needs", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("outcome", Text),
    Column("message", Text),
    Column("attempt", Integer, nullable=False),
    Column("worker_id", Text),
    Column("lease_ends_at", Moment),
    # Set only while no online worker can take the run.
    Column("queue_deadline", Moment),
    Column("started_at", Moment),
    Column("finished_at", Moment),
    *(Column(name, Double) for name in (*NORMS, *LATENCIES)),
    Column("ratio", Double),
    *(Column(name, Double) for name in SPEEDS),
    Column("priority", Integer, nullable=False, server_default="0"),
    Column("suspect", Boolean, nullable=False, server_default=false()),
    Column("cause", Text),
    Column("reproducer_sha256", Text),
    # The whole RunResult. The columns above repeat its figures for SQL.
    Column("result", Searchable),
    # Its job's, so that a claim need not read the jobs of all queued runs.
    Column("project", Text, nullable=False, server_default=DEFAULT_PROJECT),
    # It failed on a NaN or an infinity, which no norm shows.
    Column("nonfinite", Boolean, nullable=False, server_default=false()),
    UniqueConstraint("job_id", "target"),
    Index(None, "target", "outcome", "number"),
    Index(None, "outcome", "number"),
    Index(None, "state", "needs", "number"),
    Index(None, "state", "project", "priority", "number"),
    Index(None, "worker_id", "started_at"),
)

# What the runs of a job share. `store/expectations.py` has its states.
expectations = Table(
    "expectations",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("needs", "state")),
    Column("attempt", Integer, nullable=False),
    Column("queued_at", Moment, nullable=False),
    *(Column(name, Text) for name in ("worker_id", "sha256")),
    *(Column(name, Moment) for name in ("started_at", "lease_ends_at")),
    Index(None, "state", "needs"),
    Index(None, "worker_id", "started_at"),
)

# What a failed run asks of its expectation's maker. `store/closer_looks.py` has its states.
closer_looks = Table(
    "closer_looks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
    *(Column(name, Text, nullable=False) for name in ("job_id", "worker_id", "question", "state")),
    Column("lease_ends_at", Moment, nullable=False),
    Column("sha256", Text),
    Index(None, "run_id"),
    Index(None, "state", "worker_id"),
)

comparisons = Table(
    "comparisons",
    metadata,
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("check_name", Text, nullable=False),
    Column("input_set", Text, nullable=False),
    Column("output", Text, nullable=False),
    Column("passed", Boolean),
    *(Column(name, Double) for name in NORMS),
)

metrics = Table(
    "metrics",
    metadata,
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("value", Double, nullable=False),
    *(Column(name, Double) for name in ("reference", "drop", "drop_low", "drop_high", "max_drop")),
    Column("passed", Boolean),
    Column("against", Text),
    *(Column(name, Boolean, nullable=False) for name in ("bounded", "higher_is_better", "labelled")),
    Column("samples", Count, nullable=False),
)

# What a run's metrics were measured on. `name` and `key` are the data set's, and the models are known by content.
dataset_runs = Table(
    "dataset_runs",
    metadata,
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("name", "key", "model")),
    *(Column(name, Text) for name in ("original", "base")),
    *(Column(name, Count, nullable=False) for name in ("samples", "unreadable_count", "timed_batch_size")),
    Column("samples_per_second", Double),
    Index(None, "key"),
)

series = Table(
    "series",
    metadata,
    _serial(),
    Column("id", Text, nullable=False, unique=True),
    *(Column(name, Text, nullable=False) for name in ("name", "target", "hardware", "inputs")),
    Column("project", Text, nullable=False, server_default=DEFAULT_PROJECT),
    Index(None, "name"),
)

# A run's place in a series, with what may change within one. Its figures stay in `runs`.
points = Table(
    "points",
    metadata,
    Column("run_number", ForeignKey("runs.number", ondelete="CASCADE"), primary_key=True),
    Column("series_id", ForeignKey("series.id"), nullable=False),
    *(Column(name, Text, nullable=False) for name in ("model", "host", "os")),
    *(Column(name, Text) for name in ("branch", "commit", "runtime", "driver", "reference")),
    Column("commit_order", BigInteger, nullable=False, server_default="0"),
    Column("committed_at", Double, nullable=False, server_default="0"),
    Index("points_series_id_place_idx", "series_id", "commit_order", "committed_at", "run_number"),
    Index("points_series_id_branch_place_idx", "series_id", "branch", "commit_order", "committed_at", "run_number"),
)

attempts = Table(
    "attempts",
    metadata,
    Column("run_id", ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("worker", Text, nullable=False),
    Column("started_at", Moment, nullable=False),
    Column("ended_at", Moment),
    Column("ending", Text),
    # Set only if it failed for the lab's reasons and the run was queued again. `store/faults.py` has the rules.
    *(Column(name, Text) for name in ("fault", "faulty_worker_id")),
    Column("fault_proven", Boolean),
    Index(None, "faulty_worker_id"),
)

# The latest claims for each project, by the kind of worker.
turns = Table(
    "turns",
    metadata,
    _serial(),
    *(Column(name, Text, nullable=False) for name in ("queue", "project")),
    Index(None, "queue", "project", "number"),
)

# Counters for monitoring. They only grow, whatever becomes of the runs.
run_totals = Table(
    "run_totals",
    metadata,
    Column("target", Text, primary_key=True),
    Column("outcome", Text, primary_key=True),
    # The least of `totals.RUN_SECONDS` that these runs stayed within.
    Column("bucket", Text, primary_key=True),
    Column("runs", BigInteger, nullable=False),
    Column("seconds", Double, nullable=False),
)

# The runs that have ended and are not yet in `run_totals`.
run_counts = Table(
    "run_counts",
    metadata,
    _serial(),
    *(Column(name, Text, nullable=False) for name in ("target", "outcome", "bucket")),
    Column("seconds", Double, nullable=False),
)

blobs = Table(
    "blobs",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
    # Someone uploaded it or was told that it is there, so a job that names it may be on its way.
    Column("held_until", Moment, nullable=False),
)

# `holder` is "project NAME" or "token ID".
blob_grants = Table(
    "blob_grants",
    metadata,
    Column("sha256", ForeignKey("blobs.sha256", ondelete="CASCADE"), primary_key=True),
    Column("holder", Text, primary_key=True),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    # Host and device. Each start of a worker is a new row under the same name.
    Column("name", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("offer", JSON, nullable=False),
    Column("started_at", Moment, nullable=False),
    Column("last_heartbeat", Moment, nullable=False),
    Column("online_until", Moment, nullable=False),
    *(
        Column(name, Boolean, nullable=False, server_default=false())
        for name in ("drained", "stopping", "signed_off", "canary_wanted")
    ),
    Column("canary", JSON(none_as_null=True)),
    Column("last_good_canary", Moment),
    # Good canaries that it still needs in a row. Above 0 it is in quarantine.
    Column("canaries_owed", Integer, nullable=False, server_default="0"),
    # Its machine cannot do runs, which is a quarantine too, but casts no doubt on earlier results.
    Column("unfit", Boolean, nullable=False, server_default=false()),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("sha256", Text, nullable=False, unique=True),
    Column("created_at", Moment, nullable=False),
    Column("revoked_at", Moment),
    # The list of those that it is bound to, or null.
    Column("projects", JSON(none_as_null=True)),
    Column("predates_projects", Boolean, nullable=False, server_default=false()),
)

# Apart from `workers`, because a run may still be held under the id of a worker that has signed off.
worker_owners = Table(
    "worker_owners",
    metadata,
    Column("worker_id", Text, primary_key=True),
    Column("token_id", Text, nullable=False),
    Column("since", Moment, nullable=False),
)

# The runs that decide each model's state on each target. `store/states.py` explains it. The keys are digests.
states = Table(
    "states",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("scope", "model", "target")),
    *(Column(name, BigInteger) for name in ("judged_run", "newest_run")),
)
_paired = runs.c.ratio.is_not(None)
Index("runs_paired_idx", runs.c.number, postgresql_where=_paired, sqlite_where=_paired)
Index("runs_suspect_idx", runs.c.job_id, postgresql_where=runs.c.suspect, sqlite_where=runs.c.suspect)


def has_label(key: str, value: str) -> ColumnElement[bool]:
    """Give the condition that a job has this label."""
    return exists().where(job_labels.c.job_id == jobs.c.id, job_labels.c.key == key, job_labels.c.value == value)
