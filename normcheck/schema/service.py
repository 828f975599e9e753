"""The service's own documents: lists of jobs, tokens, and retention."""

from datetime import datetime
from typing import Literal, TypeAlias

from pydantic import Field

from normcheck.schema.options import Request, Text
from normcheck.schema.results import Document, JobHeader, Norms, Outcome, State

Role: TypeAlias = Literal["read", "submit", "worker", "admin"]


class TokenRequest(Request):
    name: Text = Field(description="Who or what will hold it.")
    role: Role


class Token(Document):
    id: str
    name: str
    role: Role
    created_at: datetime
    revoked_at: datetime | None = None


class NewToken(Token):
    secret: str = Field(description="Shown only this once: the service keeps its hash.")


class TokenList(Document):
    tokens: list[Token]


class MetricSummary(Document):
    """The figures of one of a run's `metrics`, which explains them."""

    name: str
    value: float
    reference: float | None = None
    drop: float | None = None
    interval: tuple[float, float] | None = None
    max_drop: float | None = None
    passed: bool | None = None
    against: str | None = None
    bounded: bool = True
    higher_is_better: bool = True
    labelled: bool = True
    samples: int


class RunSummary(Norms):
    id: str
    target: str
    state: State
    outcome: Outcome | None
    message: str | None
    p50_ms: float | None
    ratio: float | None = Field(description="Of a paired comparison.")
    suspect: bool
    metrics: list[MetricSummary] = Field(default=[], description="Of a run on a data set.")


class JobSummary(JobHeader):
    runs: list[RunSummary]


class JobPage(Document):
    jobs: list[JobSummary]
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page. Null on the last.")


class PruneRequest(Request):
    days: float | None = Field(default=None, ge=0, le=36500, description="Default: NORMCHECK_RETENTION_DAYS.")
    dry_run: bool = Field(default=False, description="Only count.")


class Amount(Document):
    blobs: int
    bytes: int


class PruneReport(Document):
    dry_run: bool
    before: datetime = Field(description="Jobs that ended before this are due.")
    jobs: int = Field(description="Cut down to their summaries.")
    removed: Amount
    kept_for_baselines: Amount = Field(
        description="Models and data sets of the jobs that `--baseline BRANCH` leads to."
    )
    kept_for_grace: Amount = Field(description="No job needs them, but they were used within the grace time.")
