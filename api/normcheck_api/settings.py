"""The service's settings, from `NORMCHECK_*` variables."""

import re
from pathlib import Path
from typing import Annotated, Self, TypeAlias

from platformdirs import user_data_path
from pydantic import Field, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from normcheck.schema.options import ProjectName
from normcheck.schema.service import LASTING_BRANCHES, Role

_Days: TypeAlias = Annotated[float, Field(gt=0, le=36500)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="NORMCHECK_", env_ignore_empty=True, allow_inf_nan=False)

    data_dir: Path = Field(default_factory=lambda: user_data_path("normcheck"))
    database_url: str | None = Field(default=None, repr=False)
    broker_url: str | None = Field(default=None, repr=False)
    lease_seconds: float = Field(default=30, ge=1, le=86400)
    queue_timeout: float | None = Field(default=None, ge=0, le=604800)
    # Comma-separated patterns, such as `models.example.org,*.hf.co`.
    fetch_hosts: str = ""
    # Comma-separated patterns of the repositories for which the Hub gets `HF_TOKEN`, such as `acme/*`.
    hf_token_repos: str = ""
    # Such as `s3://bucket/prefix`. Without it, blobs lie in the data folder.
    blob_url: str | None = Field(default=None, repr=False)
    retention_days: _Days | None = None
    # For the projects that have another period, as in `acme/vision=30,speech=365`.
    project_retention_days: Annotated[dict[ProjectName, _Days], NoDecode] = {}
    # Comma-separated patterns of the branches that are no pull request's, beside each project's default branch.
    lasting_branches: str = LASTING_BRANCHES
    # Comma-separated patterns of the branches whose baselines outlive retention.
    keep_branches: str = "*"
    blob_grace_seconds: float = Field(default=3600, ge=1, le=604800)
    canary_seconds: float = Field(default=900, ge=1, le=604800)
    admin_token: str | None = Field(default=None, repr=False)
    worker_token: str | None = Field(default=None, repr=False)
    max_upload_mb: float = Field(default=32768, gt=0)
    max_request_mb: float = Field(default=1, gt=0)
    max_targets: int = Field(default=64, ge=1)
    max_tensor_elements: int = Field(default=500_000_000, ge=1, le=10**11)
    max_queued_jobs: int = Field(default=10_000, ge=1)
    max_run_seconds: float = Field(default=14400, gt=0, le=86400)
    max_memory_mb: int = Field(default=262144, ge=1, le=2**31)
    max_priority: int = Field(default=100, ge=0, le=100)

    @field_validator("admin_token", "worker_token")
    @classmethod
    def _hard_to_guess(cls, secret: str | None, others: ValidationInfo) -> str | None:
        # A secret that was read from a file often ends in a line break.
        secret = secret and secret.strip()
        if secret is not None and not re.fullmatch("[!-~]{16,255}", secret):
            raise ValueError("it needs 16 to 255 ASCII characters and no space. `openssl rand -hex 24` makes one.")
        if secret and secret == others.data.get("admin_token"):
            raise ValueError("it must differ from NORMCHECK_ADMIN_TOKEN.")
        return secret

    @field_validator("project_retention_days", mode="before")
    @classmethod
    def _by_project(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        parts = [part.rpartition("=") for part in given.split(",") if part.strip()]
        if not all(project.strip() for project, _, _ in parts):
            raise ValueError("it must be like acme/vision=30,speech=365.")
        return {project: days for project, _, days in parts}

    @model_validator(mode="after")
    def _absolute(self) -> Self:
        self.data_dir = self.data_dir.expanduser().absolute()
        return self

    def tokens(self) -> dict[Role, str]:
        given: dict[Role, str | None] = {"admin": self.admin_token, "worker": self.worker_token}
        return {role: secret for role, secret in given.items() if secret}

    @property
    def embedded(self) -> bool:
        """Whether the service brings its own workers. It does with no broker, since no other process can then join."""
        return self.broker_url is None

    @property
    def default_queue_timeout(self) -> float:
        if self.queue_timeout is not None:
            return self.queue_timeout
        return 5 if self.embedded else 600

    @property
    def heartbeat_seconds(self) -> float:
        return min(2, self.lease_seconds / 5)
