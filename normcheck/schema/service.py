"""The service's own documents: lists of jobs, projects, tokens, and retention."""

from datetime import datetime
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, model_validator

from normcheck.schema.options import ProjectName, Request, Text
from normcheck.schema.results import Document, JobHeader, Norms, Outcome, State

Role: TypeAlias = Literal["read", "submit", "worker", "admin"]
# Patterns of the usual branches that outlast a pull request.
LASTING_BRANCHES = "main,master,trunk,dev,develop,release*,stable*,nightly*"


class Checkout(BaseModel):
    """What a client knows of the place that it submits from. It is no part of the job, and travels in the query."""

    model_config = ConfigDict(frozen=True)

    repository: ProjectName | None = Field(default=None, description="The project of a job that names none.")
    default_branch: Text | None = Field(default=None, description="The repository's.")
    dirty: bool = Field(default=False, description="It has uncommitted changes, so the job is no baseline.")
    pull_request: bool | None = Field(default=None, description="Whether the branch is one's. Default: by its name.")
    committed_at: float | None = Field(
        default=None, allow_inf_nan=False, description="The commit's Unix time, which places one that is sent late."
    )


class Project(Document):
    name: str
    default_branch: str | None = Field(description="Null until a client has named it.")


class ProjectList(Document):
    projects: list[Project]


class TokenRequest(Request):
    name: Text = Field(description="Who or what will hold it.")
    role: Role
    projects: list[ProjectName] | None = Field(
        default=None, min_length=1, max_length=1000, description="It sees only these. Default: all."
    )

    @model_validator(mode="after")
    def _only_users_are_bound(self) -> Self:
        if self.projects and self.role not in ("read", "submit"):
            raise ValueError(f"the role {self.role} serves all projects. Only read and submit can be bound to some.")
        return self


class Token(Document):
    id: str
    name: str
    role: Role
    projects: list[str] | None = Field(default=None, description="Null if it sees all.")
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
    project: ProjectName | None = Field(
        default=None, description="Only its jobs. Then `days` overrides its own period."
    )
    dry_run: bool = Field(default=False, description="Only count.")


class Amount(Document):
    blobs: int
    bytes: int


class PruneReport(Document):
    dry_run: bool
    before: datetime | None = Field(description="Jobs that ended before this are due, unless their project is below.")
    before_by_project: dict[str, datetime] = Field(default={}, description="For those with a period of their own.")
    jobs: int = Field(description="Cut down to their summaries.")
    removed: Amount
    kept_for_baselines: Amount = Field(
        description="Models and data sets of the jobs that `--baseline BRANCH` leads to."
    )
    kept_for_grace: Amount = Field(description="No job needs them, but they were used within the grace time.")
