"""The branch and commit that a job comes from: the CI system's word, or else git's."""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from normcheck.plan.request import JobRequest


class Revision(NamedTuple):
    branch: str | None
    commit: str | None


def with_revision(jobs: list[JobRequest]) -> list[JobRequest]:
    """Give each job the branch and commit of the checkout, where neither a flag nor a job file says them."""
    found = {name: value[:255] for name, value in find_revision()._asdict().items() if value and value.isprintable()}
    stamped = []
    for job in jobs:
        missing = {name: value for name, value in found.items() if getattr(job.spec, name) is None}
        stamped.append(replace(job, spec=job.spec.model_copy(update=missing)))
    return stamped


def find_revision() -> Revision:
    # CI systems check out a detached head, or a merge that nobody made, so git comes last.
    return next((found for source in (_github, _gitlab, _git) if any(found := source())), Revision(None, None))


def _github() -> Revision:
    commit, ref = os.environ.get("GITHUB_SHA"), os.environ.get("GITHUB_REF", "")
    if branch := os.environ.get("GITHUB_HEAD_REF"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            request = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())["pull_request"]
            commit = str(request["head"]["sha"])
            # A fork that was deleted has no repository.
            source = (request["head"]["repo"] or {"full_name": "fork"})["full_name"]
            branch = _in_fork(branch, source, request["base"]["repo"]["full_name"])
    elif ref:
        branch = ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None
    elif os.environ.get("GITHUB_REF_TYPE") != "tag":
        branch = os.environ.get("GITHUB_REF_NAME")
    return Revision(branch, commit)


def _gitlab() -> Revision:
    variable = os.environ.get
    if branch := variable("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME"):
        source, home = variable("CI_MERGE_REQUEST_SOURCE_PROJECT_PATH"), variable("CI_MERGE_REQUEST_PROJECT_PATH")
        branch = _in_fork(branch, source, home)
    elif not variable("CI_COMMIT_TAG"):
        branch = variable("CI_COMMIT_BRANCH") or variable("CI_COMMIT_REF_NAME")
    # The first is set only in a pipeline for merged results, where the second is the merge.
    return Revision(branch, variable("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA") or variable("CI_COMMIT_SHA"))


def _in_fork(branch: str, source: str | None, home: str | None) -> str:
    """Put a fork's name and a colon before its branch.

    A fork's `main` must not become the baseline of ours. Git allows no colon in a branch's name.
    """
    return f"{source}:{branch}" if source and home and source != home else branch


def _git() -> Revision:
    try:
        command = ["git", "rev-parse", "HEAD", "--symbolic-full-name", "HEAD"]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=10, stdin=subprocess.DEVNULL)
        commit, ref = answer.stdout.decode().split()
    except (OSError, subprocess.SubprocessError, ValueError):  # no git, no repository, or no commit yet
        return Revision(None, None)
    return Revision(ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None, commit)
