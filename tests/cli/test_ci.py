"""What a CI system sees: report files, the revision, the GitHub Action and the GitLab example."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from normcheck import Options
from normcheck.plan.request import make_request
from normcheck_cli.revision import find_checkout, find_commit_time, find_revision, with_checkout
from support import models
from support.running import cli
from support.servers import program

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STAND_IN = """
#include <stdio.h>
extern int own, runners;
int main(int count, char **words) { puts(words[count > 1]); return own + runners; }
"""
WRONG = "faulty:cpu,fault=wrong_last"


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch, script_path, tmp_path):
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "CI_", "GIT_", "JENKINS_", "TF_BUILD", "TEAMCITY_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CI", "false")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setenv("PATH", script_path)
    monkeypatch.chdir(tmp_path)


def git(*words):
    command = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def test_the_revision_from_git():
    assert find_revision() == (None, None)
    git("init", "--initial-branch", "team/topic")
    assert find_revision() == (None, None)
    git("commit", "--allow-empty", "-m", "first")
    git("tag", "team/topic")
    commit = git("rev-parse", "HEAD")
    assert find_revision() == ("team/topic", commit)
    git("checkout", "--detach")
    assert find_revision() == (None, commit)


def test_the_repository_from_git(monkeypatch):
    assert find_checkout().repository is None
    git("init", "--initial-branch", "trunk", "net")
    Path("net/deep").mkdir()
    monkeypatch.chdir("net/deep")
    assert find_checkout().repository == "net"
    git("remote", "add", "origin", "nowhere")
    for address in (
        "https://me:se/cr@t@git.example.invalid:8443/acme/ml/net.git/",
        "ssh://git@git.example.invalid:22/acme/ml/net",
        "git@git.example.invalid:acme/ml/net.git",
        "me:secret@git.example.invalid:acme/ml/net.git",
        "git@[2001:db8::1]:acme/ml/net.git",
        "gcrypt::https://me:secret@git.example.invalid/acme/ml/net.git?token=secret",
    ):
        git("remote", "set-url", "origin", address)
        assert find_checkout().repository == "acme/ml/net", address
    git("remote", "set-url", "origin", "https://me:secret@net.example.invalid/")
    assert find_checkout().repository == "net.example.invalid"
    git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/trunk")
    assert find_checkout().default_branch == "trunk"
    for name, value in {"GITHUB_SHA": "c", "GITHUB_REPOSITORY": "us/net", "GITHUB_HEAD_REF": "topic"}.items():
        monkeypatch.setenv(name, value)
    assert find_checkout().model_dump(exclude_defaults=True) == {"repository": "us/net", "pull_request": True}


def test_a_download_is_not_dirty_where_the_cache_lies_in_the_checkout(monkeypatch, web):
    git("init")
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(Path("cache").absolute()))
    web.pages["/m.onnx"] = (model := models.two_outputs(Path("m.onnx"))).read_bytes()
    jobs = with_checkout([make_request(one, ["onnx:cpu"], Options()) for one in (f"{web.url}/m.onnx", model)])
    assert [job.checkout.dirty for job in jobs] == [False, True]


def test_what_is_dirty(monkeypatch, tmp_path):
    def dirty(model, commit=None):
        return with_checkout([make_request(model, ["onnx:cpu"], Options(commit=commit))])[0].checkout.dirty

    def commit_with(operator):
        models.save(Path("net.onnx"), f"(float[2] x) => (float[2] y) {{ y = {operator}(x) }}")
        git("add", "net.onnx", "../.gitignore")
        git("commit", "-m", operator)
        return git("rev-parse", "--short", "HEAD")

    outside = models.two_outputs(tmp_path / "outside.onnx")
    assert not dirty(outside)
    git("init", "repository")
    for name in ("new[1].onnx", "build/net.onnx"):
        models.two_outputs(Path("repository/deep", name))
    Path("repository/.gitignore").write_text("build/")
    monkeypatch.chdir("repository/deep")
    old, head = commit_with("Neg"), commit_with("Relu")
    every = ("net.onnx", "build/net.onnx", outside, "new[1].onnx")
    assert [dirty(model) for model in every] == [False, False, False, True]
    assert [dirty(model, head) for model in every] == [False] * 4
    assert [dirty(model, old) for model in every] == [True, False, False, False]
    git("checkout", old, "--", "net.onnx")
    assert [dirty("net.onnx", commit) for commit in (None, head, old, "unknown")] == [True, True, False, False]
    assert dirty("build/net.onnx")
    for name in ("CI", "JENKINS_URL", "GITHUB_SHA", "CI_COMMIT_SHA"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "true")
            assert not dirty("new[1].onnx"), name


def test_a_commit_is_dated_after_its_ancestors_whatever_the_clock_said(monkeypatch):
    git("init")
    times = []
    for second in (5, 5, 1, 9):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"{10**9 + second} +0000")
        git("commit", "--allow-empty", "-m", "next")
        times.append(find_commit_time(find_revision().commit))
    assert times[0] < times[1] <= times[2] < times[3] == 10**9 + 9
    pushed = {"head": {"sha": "a" * 40}, "updated_at": "1970-01-01T00:01:00Z"}
    Path("event.json").write_text(json.dumps({"pull_request": pushed}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", "event.json")
    assert [find_commit_time(commit) for commit in ("a" * 40, "b" * 40, "--all")] == [60, None, None]
    monkeypatch.setenv("CI_COMMIT_SHA", "b" * 40)
    monkeypatch.setenv("CI_COMMIT_TIMESTAMP", "1970-01-01T01:02:00+01:00")
    assert [find_commit_time(commit) for commit in ("b" * 40, "c" * 40)] == [120, None]


def test_a_checkouts_jobs_go_to_its_project_and_are_cancelled_there(embedded):
    git("init", "--initial-branch", "main")
    git("remote", "add", "origin", "git@git.example.invalid:acme/vision.git")
    model = models.two_outputs(Path("net.onnx"))
    git("add", "net.onnx")
    git("commit", "-m", "first")
    models.save(model, "(float[2] x) => (float[2] y) { y = Relu(x) }")
    flags = ["--target", "openvino:npu", "--queue-timeout", 0, "--json", "-"]
    job = json.loads(cli("submit", model, *flags, NORMCHECK_URL=embedded.url).stdout)
    assert (job["project"], job["branch"], job["dirty"]) == ("acme/vision", "main", True)
    assert json.loads(cli("run", model, *flags).stdout)["project"] == "acme/vision"

    def states(*words, code=0):
        done = cli("cancel", *words, NORMCHECK_URL=embedded.url)
        assert done.returncode == code, done.stderr
        return [embedded.get(one)["state"] for one in waiting]

    waiting = [
        embedded.submit(model, "openvino:npu", project=project, branch=branch, queue_timeout=600)
        for project, branch in (("acme/vision", "topic"), ("acme/vision", "other"), ("acme/speech", "topic"))
    ]
    assert states("--branch", "", code=2) == states("0" * 32, code=2) == states("--all", "--dry-run") == ["queued"] * 3
    assert states("--branch", "topic") == ["cancelled", "queued", "queued"]
    assert states(waiting[1]["id"], f"{embedded.url}/ui/jobs/{waiting[2]['id']}") == ["cancelled"] * 3


@pytest.mark.parametrize(
    ("variables", "revision"),
    [
        ("GITHUB_SHA=c GITHUB_REF=refs/heads/a/b GITHUB_HEAD_REF=", ("a/b", "c")),
        ("GITHUB_SHA=c GITHUB_REF=refs/tags/main GITHUB_REF_NAME=main", (None, "c")),
        ("GITHUB_SHA=c GITHUB_REF=refs/pull/1/merge GITHUB_HEAD_REF=topic", ("topic", "c")),
        ("GITHUB_SHA=c GITHUB_HEAD_REF=topic GITHUB_EVENT_PATH=us.json", ("topic", "head")),
        ("GITHUB_SHA=c GITHUB_HEAD_REF=main GITHUB_EVENT_PATH=them.json", ("them/net:main", "head")),
        ("GITHUB_SHA=c GITHUB_HEAD_REF=live GITHUB_EVENT_PATH=us.json", ("us/net:live", "head")),
        ("GITHUB_SHA=c GITHUB_HEAD_REF=develop GITHUB_EVENT_PATH=us.json", ("us/net:develop", "head")),
        ("GITHUB_SHA=c GITHUB_HEAD_REF=main GITHUB_REPOSITORY=us/net", ("us/net:main", "c")),
    ],
)
def test_the_revision_from_github(variables, revision, monkeypatch):
    for owner in ("us", "them"):
        sides = {
            "head": {"sha": "head", "repo": {"full_name": f"{owner}/net"}},
            "base": {"repo": {"full_name": "us/net"}},
        }
        Path(f"{owner}.json").write_text(json.dumps({"pull_request": sides, "repository": {"default_branch": "live"}}))
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert find_revision() == revision


def merge_request(branch, source="us/net", **more):
    """What GitLab's reference of predefined variables gives such a pipeline. A fork's runs in the fork."""
    own = {
        "SOURCE_BRANCH_NAME": branch,
        "SOURCE_PROJECT_PATH": source,
        "PROJECT_PATH": "us/net",
        "SOURCE_BRANCH_SHA": "",
    }
    variables = {"PIPELINE_SOURCE": "merge_request_event", "COMMIT_REF_NAME": branch, "PROJECT_PATH": source}
    return variables | {f"MERGE_REQUEST_{name}": value for name, value in (own | more).items()}


EXTERNAL = {"SOURCE_BRANCH_NAME": "topic", "SOURCE_REPOSITORY": "hub/net", "TARGET_REPOSITORY": "hub/net"}


@pytest.mark.parametrize(
    ("variables", "revision", "is_request"),
    [
        ({"COMMIT_BRANCH": "live", "COMMIT_REF_NAME": "live"}, ("live", "c"), False),
        ({"COMMIT_BRANCH": "topic", "OPEN_MERGE_REQUESTS": "us/net!3"}, ("topic", "c"), True),
        ({"COMMIT_TAG": "main", "COMMIT_REF_NAME": "main"}, (None, "c"), False),
        (merge_request("topic"), ("topic", "c"), True),
        (merge_request("topic", SOURCE_BRANCH_SHA="head"), ("topic", "head"), True),
        (merge_request("topic", "them/net"), ("them/net:topic", "c"), True),
        (merge_request("live"), ("us/net:live", "c"), True),
        (merge_request("v2", SOURCE_BRANCH_PROTECTED="true"), ("us/net:v2", "c"), True),
        ({"PIPELINE_SOURCE": "merge_request_event", "COMMIT_REF_NAME": "live"}, (None, "c"), False),
        ({f"EXTERNAL_PULL_REQUEST_{name}": value for name, value in EXTERNAL.items()}, ("topic", "c"), True),
    ],
)
def test_the_revision_and_the_checkout_from_gitlab(variables, revision, is_request, monkeypatch):
    for name, value in ({"COMMIT_SHA": "c", "PROJECT_PATH": "us/net", "DEFAULT_BRANCH": "live"} | variables).items():
        monkeypatch.setenv(f"CI_{name}", value)
    found = find_checkout()
    assert find_revision() == revision
    assert (found.repository, found.default_branch, found.pull_request) == ("us/net", "live", is_request)


@pytest.mark.parametrize(
    "job", [["my models/net.onnx", "--target", "onnxruntime:cpu", "--target", WRONG], ["-f", "j.yaml"]]
)
def test_reports_are_written_on_failure_and_their_command_fails_again(job):
    models.two_outputs(Path("my models/net.onnx"))
    Path("j.yaml").write_text(f"models: [my models/net.onnx]\ntargets: [onnxruntime:cpu, '{WRONG}']")
    reports = ["--junit", "out/junit.xml", "--markdown", "-", "--csv", "runs.csv"]
    done = cli("run", *job, "--time", "0", "--no-diagnose", "--commit", "typed", *reports, CI_COMMIT_BRANCH="found")
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("## ❌ normcheck: fail")
    assert ElementTree.parse("out/junit.xml").getroot().get("failures") == "1"
    rows = list(csv.DictReader(Path("runs.csv").read_text().splitlines()))
    assert [(row["outcome"], row["branch"], row["commit"]) for row in rows] == [
        ("pass", "found", "typed"),
        ("mismatch", "found", "typed"),
    ]
    [command] = re.findall("```sh\n(.*)\n", done.stdout)
    again = cli(*shlex.split(command)[1:], "--json", "job.json")
    assert (again.returncode, "onnxruntime:cpu  " in again.stdout) == (1, False)


def test_compare_reports_a_slower_target():
    sides = ["--target", "faulty:cpu,fault=says_12", "--base-target", "faulty:cpu,fault=says_10", "--time", "0.02"]
    done = cli("compare", models.two_outputs(Path("net.onnx")), *sides, "--junit", "junit.xml")
    assert (done.returncode, "12 ms" in done.stdout) == (1, True), done.stdout + done.stderr
    failure = ElementTree.parse("junit.xml").find(".//failure")
    assert (failure.get("type"), "--base-target faulty:cpu,fault=says_10" in failure.text) == ("slower", True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--json - --junit -", "both name"), ("--baseline main", "only the service"), ("--csv .", "write")],
)
def test_bad_usage(flags, cause):
    done = cli("run", models.two_outputs(Path("net.onnx")), "--target", "onnx:cpu", *flags.split())
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_actionlint_accepts_the_action_and_its_example():
    git("init")
    workflows = Path(".github/workflows")
    for folder in (workflows, Path("normcheck")):
        folder.mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", "normcheck")
    shutil.copy(ROOT / "examples/ci/github.yml", workflows)
    # It reads an action's inputs and outputs, but checks steps and their expressions only in a workflow.
    call = {"inputs": {name: {"type": "string"} for name in ACTION["inputs"]}}
    outputs = {name: output["value"] for name, output in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": ACTION["runs"]["steps"]}
    (workflows / "steps.yml").write_text(yaml.safe_dump({"on": {"workflow_call": call}, "jobs": {"steps": job}}))
    done = subprocess.run([program("actionlint")], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    Path("normcheck/action.yml").write_text((ROOT / "action.yml").read_text().replace("  baseline:\n", "  other:\n"))
    assert '"baseline" is not defined' in subprocess.run([program("actionlint")], capture_output=True, text=True).stdout


def act(step="check", **inputs):
    """One of the action's steps, as a runner starts it. An earlier step's output goes by its whole expression."""
    [step] = (one for one in ACTION["runs"]["steps"] if one["id"] == step)
    given = {name: inputs.get(value.split()[1].removeprefix("inputs."), "") for name, value in step["env"].items()}
    given |= {"RUNNER_TEMP": str(Path.cwd()), "GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    done = subprocess.run(command, env=os.environ | given, capture_output=True, text=True)
    return done, dict(line.split("=", 1) for line in Path("outputs").read_text().splitlines())


def test_the_action_fails_with_the_model_and_expands_nothing():
    model = models.two_outputs(Path("-a $(touch b).onnx"))
    args = "--time 0 --no-diagnose\n--label 'note=$HOME and *'"
    done, outputs = act(model=str(model), targets=f"onnxruntime:cpu\n{WRONG}\n", args=args, project="$HOME")
    assert (done.returncode, outputs["verdict"]) == (1, "fail"), done.stderr
    job = json.loads(Path(outputs["reports"], "job.json").read_text())
    assert (job["name"], job["labels"], len(job["runs"])) == (model.name, {"note": "$HOME and *"}, 2)
    assert job["project"] == "$HOME"
    assert "normcheck run './-a $(touch b).onnx'" in Path("summary").read_text()


def test_the_action_finds_pythons_shared_library_and_keeps_the_runners_own(monkeypatch):
    """A stand-in for Python needs a library beside its `bin`, and one that the runner names. It prints a word."""
    for folder in ("python/lib", "python/bin", "cuda", "normcheck-venv/bin"):
        Path(folder).mkdir(parents=True)
    linked = ["-Lpython/lib", "-Lcuda", "-lown", "-lrunners"]
    for source, *flags in (
        ("int own;", "-shared", "-fPIC", "-o", "python/lib/libown.so"),
        ("int runners;", "-shared", "-fPIC", "-o", "cuda/librunners.so"),
        (STAND_IN, "-o", "python/bin/python", *linked),
    ):
        subprocess.run([program("cc"), "-xc", "-", *flags], input=source.encode(), check=True)
    python = Path("python/bin/python").absolute()
    for name in ("pip", "normcheck"):
        Path("normcheck-venv/bin", name).symlink_to(python)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path("cuda").absolute()))
    assert subprocess.run([python], capture_output=True).returncode != 0
    installed, outputs = act("install", **{"steps.python.outputs.python-path": str(python)})
    checked, _ = act(**{f"steps.install.outputs.{name}": value for name, value in outputs.items()})
    assert (installed.stdout.split(), checked.stdout.split()) == (["-m", "install"], ["run"]), installed.stderr


def test_the_action_stops_at_an_unmatched_quote():
    done, outputs = act(model=str(models.two_outputs(Path("net.onnx"))), targets="openvino:cpu", args="--linf '0")
    assert (done.returncode != 0, "verdict" in outputs) == (True, False)


def test_the_action_submits_and_a_missing_baseline_does_not_pass(embedded):
    model = str(models.two_outputs(Path("net.onnx")))
    done, outputs = act(
        model=model, targets="onnxruntime:cpu", url=embedded.url, baseline="nowhere", args="--time 0.05"
    )
    assert (done.returncode, outputs["verdict"]) == (3, "inconclusive"), done.stderr
    assert "nowhere: not found" in Path("summary").read_text()


def test_the_gitlab_example(embedded):
    job = yaml.safe_load((ROOT / "examples/ci/gitlab.yml").read_text())["normcheck"]
    models.two_outputs(Path("models/net.onnx"))
    variables = {"NORMCHECK_URL": embedded.url, "CI_COMMIT_BRANCH": "gitlab", "CI_COMMIT_SHA": "c"}
    done = subprocess.run(["sh", "-ec", *job["script"]], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ElementTree.parse(job["artifacts"]["reports"]["junit"]).getroot().get("tests") == "2"
