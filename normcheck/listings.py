"""Jobs in brief, as the service lists them."""

from pydantic import Field

from normcheck.results import Document, JobHeader, Norms, Outcome, State


class RunSummary(Norms):
    id: str
    target: str
    state: State
    outcome: Outcome | None
    message: str | None
    p50_ms: float | None
    ratio: float | None = Field(description="Of a paired comparison.")
    suspect: bool


class JobSummary(JobHeader):
    runs: list[RunSummary]


class JobPage(Document):
    jobs: list[JobSummary]
    next_cursor: str | None = Field(description="Pass it as `cursor` for the next page. Null on the last.")
