"""The repository, branch and commit that a job comes from: the CI system's word, or else git's."""

import json
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from normcheck.plan.request import JobRequest
from normcheck.schema.service import LASTING_BRANCHES, Checkout

# Most CI systems set the first. The others are those of Jenkins, Azure Pipelines and TeamCity.
_CI_VARIABLES = ("CI", "JENKINS_URL", "TF_BUILD", "TEAMCITY_VERSION")
# The last is also set in the plain pipeline of a branch that has an open merge request.
_GITLAB_REQUESTS = (
    "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME",
    "CI_EXTERNAL_PULL_REQUEST_SOURCE_BRANCH_NAME",
    "CI_OPEN_MERGE_REQUESTS",
)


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


def with_checkout(jobs: list[JobRequest]) -> list[JobRequest]:
    """Do as `with_revision` does, and add what the service needs to know to file each job."""
    checkout = find_checkout()
    stamped = with_revision(jobs)
    times = {commit: find_commit_time(commit) for commit in {job.spec.commit for job in stamped} if commit}
    filed = []
    for asked, job in zip(jobs, stamped, strict=True):
        own = {"dirty": _is_dirty(asked), "committed_at": times.get(job.spec.commit or "")}
        filed.append(replace(job, checkout=checkout.model_copy(update=own)))
    return filed


def _is_dirty(job: JobRequest) -> bool:
    """Tell whether git knows that a job, as it was typed, is not what its commit holds or builds.

    A CI job never is, since whatever its steps have made or changed follows from the commit.
    """
    spec = job.spec
    if _is_in_ci() or not (top := _ask_git("rev-parse", "--show-toplevel")):
        return False
    paths = (job.locate(file).resolve() for file in (spec.model, spec.config, *spec.external_data) if file)
    # A cache may lie in the checkout, as where a home folder is one.
    downloaded = {one.path.resolve() for one in job.downloads}
    model = [str(path) for path in paths if path.is_relative_to(Path(top).resolve()) and path not in downloaded]
    if spec.commit and (named := _resolved(spec.commit)) != _resolved("HEAD"):
        # An older commit's model may be sent from any checkout, and git may not even have that commit.
        return bool(named and model and _ask_git("diff", "--name-only", "--diff-filter=d", named, "--", *model))
    if _ask_git("status", "--porcelain", "--untracked-files=no"):
        return True
    # Other untracked files are reports and the like. An ignored model is a build's output, and whoever names the
    # commit vouches that an untracked one is too.
    return bool(model and not spec.commit and _ask_git("ls-files", "--others", "--exclude-standard", "--", *model))


def _resolved(commit: str) -> str:
    return _ask_git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{commit}^{{commit}}")


def _is_in_ci() -> bool:
    is_flagged = any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _CI_VARIABLES)
    return is_flagged or any(_github()) or any(_gitlab())


def find_commit_time(commit: str) -> float | None:
    """Tell when a commit was made, so that the service can place one that reaches it after a later one.

    Git's times are whole seconds by anyone's clock. So a commit counts as no older than its recent ancestors, and as a
    millisecond newer than each that shares its second.
    """
    if not re.fullmatch("[0-9a-f]{7,64}", commit):
        return None
    history = _ask_git("rev-list", "--timestamp", "--max-count=500", commit, "--").splitlines()
    if times := [int(line.split()[0]) for line in history]:
        return max(times) + (times.count(max(times)) - 1) / 1000
    # GitHub checks out only a pull request's merge. Its event was sent when the head was pushed, or later.
    with suppress(OSError, ValueError, KeyError, TypeError):
        if (request := _github_event()["pull_request"])["head"]["sha"] == commit:
            return datetime.fromisoformat(request["updated_at"]).timestamp()
    # A GitLab job's image need not have git.
    with suppress(ValueError, KeyError):
        if os.environ["CI_COMMIT_SHA"] == commit:
            return datetime.fromisoformat(os.environ["CI_COMMIT_TIMESTAMP"]).timestamp()
    return None


def find_checkout() -> Checkout:
    """Describe the place that the command runs in, as far as that is the same for all its jobs."""
    variable, repository = os.environ.get, find_repository()
    default_branch, pull_request = _default_branch_by_ci(), None
    if any(_github()):
        pull_request = bool(variable("GITHUB_HEAD_REF"))
    elif any(_gitlab()):
        pull_request = any(map(variable, _GITLAB_REQUESTS))
    elif repository:
        default_branch = _ask_git("symbolic-ref", "refs/remotes/origin/HEAD").removeprefix("refs/remotes/origin/")
    return Checkout(repository=repository, default_branch=_fitting(default_branch, 255), pull_request=pull_request)


def _default_branch_by_ci() -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(_github_event()["repository"]["default_branch"])
    return os.environ.get("CI_DEFAULT_BRANCH")


def find_repository() -> str | None:
    from_ci = map(os.environ.get, ("GITHUB_REPOSITORY", "CI_MERGE_REQUEST_PROJECT_PATH", "CI_PROJECT_PATH"))
    return _fitting(next(filter(None, from_ci), None) or _git_repository(), 100)


def _fitting(name: str | None, length: int) -> str | None:
    """Keep the end of a long name, since that tells repositories apart."""
    return (name[-length:].strip() or None) if name and name.isprintable() else None


def find_revision() -> Revision:
    # CI systems check out a detached head, or a merge that nobody made, so git comes last.
    return next((found for source in (_github, _gitlab, _git) if any(found := source())), Revision(None, None))


def _github() -> Revision:
    commit, ref = os.environ.get("GITHUB_SHA"), os.environ.get("GITHUB_REF", "")
    if branch := os.environ.get("GITHUB_HEAD_REF"):
        source = home = os.environ.get("GITHUB_REPOSITORY")
        with suppress(OSError, ValueError, KeyError, TypeError):
            request = _github_event()["pull_request"]
            commit, home = str(request["head"]["sha"]), request["base"]["repo"]["full_name"]
            # A fork that was deleted has no repository.
            source = (request["head"]["repo"] or {"full_name": "fork"})["full_name"]
        branch = _of_request(branch, source, home)
    elif ref:
        branch = ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None
    elif os.environ.get("GITHUB_REF_TYPE") != "tag":
        branch = os.environ.get("GITHUB_REF_NAME")
    return Revision(branch, commit)


def _gitlab() -> Revision:
    variable, commit = os.environ.get, None
    if branch := variable("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME"):
        source, home = variable("CI_MERGE_REQUEST_SOURCE_PROJECT_PATH"), variable("CI_MERGE_REQUEST_PROJECT_PATH")
        is_protected = variable("CI_MERGE_REQUEST_SOURCE_BRANCH_PROTECTED") == "true"
        # This is set only in a pipeline for merged results, where CI_COMMIT_SHA is the merge.
        commit = variable("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA")
        branch = _of_request(branch, source, home, is_protected=is_protected)
    elif branch := variable("CI_EXTERNAL_PULL_REQUEST_SOURCE_BRANCH_NAME"):
        source, home = (variable(f"CI_EXTERNAL_PULL_REQUEST_{side}_REPOSITORY") for side in ("SOURCE", "TARGET"))
        branch = _of_request(branch, source, home)
    # A merge request that has been closed has no variables of its own, and its branch may be a fork's.
    elif not (variable("CI_COMMIT_TAG") or variable("CI_PIPELINE_SOURCE") == "merge_request_event"):
        branch = variable("CI_COMMIT_BRANCH") or variable("CI_COMMIT_REF_NAME")
    return Revision(branch, commit or variable("CI_COMMIT_SHA"))


def _of_request(branch: str, source: str | None, home: str | None, *, is_protected: bool = False) -> str:
    """Name a pull request's branch. Where it could pass for one of our lasting ones, its repository goes before it.

    Neither a fork's `main` nor the merge of ours into another branch may become the baseline of `main`. Git allows no
    colon in a branch's name.
    """
    is_usual = any(fnmatchcase(branch, pattern) for pattern in LASTING_BRANCHES.split(","))
    is_lasting = is_protected or is_usual or branch == _default_branch_by_ci()
    is_fork = source and home and source != home
    return f"{source or home or 'request'}:{branch}" if is_fork or is_lasting else branch


def _github_event() -> Any:
    return json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())


def _git() -> Revision:
    match _ask_git("rev-parse", "HEAD", "--symbolic-full-name", "HEAD").split("\n"):
        case [commit, ref]:
            return Revision(ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None, commit)
    return Revision(None, None)


def _git_repository() -> str:
    """Name the repository as a CI system does, by its path on its host. One with no host goes by its folder."""
    remotes = _ask_git("remote").split()
    # By custom, `upstream` is the repository that `origin` is a fork of.
    remote = next((name for name in ("upstream", "origin", *remotes) if name in remotes), None)
    address = _ask_git("remote", "get-url", "--", remote) if remote else ""
    # A remote helper's name may stand before the address, as in gcrypt::https://HOST/PATH.
    address = re.sub(r"^[\w+.-]+::", "", address)
    # The host goes, and any login with it: https://LOGIN@HOST/PATH, or LOGIN@HOST:PATH.
    if hosted := re.fullmatch(r"(?!file:)(?:[\w+.-]+://|(?=[^/]+:))(?:.*@)?(\[.*?]|[^/:]*)(.*)", address):
        path = re.sub(r"^:\d+(?=/|$)" if "://" in address else "^:", "", re.split("[?#]", hosted[2])[0])
        return path.strip("/").removesuffix(".git") or hosted[1]
    # All worktrees of one repository have this folder in common.
    address = address or _ask_git("rev-parse", "--git-common-dir")
    return Path(address.removesuffix(".git")).resolve().name if address else ""


def _ask_git(*words: str) -> str:
    """Give git's answer. It is empty with no git, no repository, or no commit yet."""
    try:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *words]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=60, stdin=subprocess.DEVNULL)
        return answer.stdout.decode(errors="replace").strip()
    except (OSError, subprocess.SubprocessError):
        return ""
