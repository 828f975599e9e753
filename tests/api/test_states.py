"""The state of a model on a target, on SQLite and on Postgres."""

import secrets
import uuid
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from random import Random
from threading import Barrier

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import select

from normcheck.schema.fleet import CanaryResult
from normcheck.schema.results import Check, OutputResult
from normcheck.schema.spec import JobSpec
from normcheck_api.store import baselines, overview, queue, schema, states, workers
from normcheck_api.store.commits import NO_BRANCH, Place
from normcheck_api.store.database import Database
from support.measured import file
from support.stored import offer, queue_job, result, store_job

CUDA = "onnxruntime:cuda"
SUBJECT = states.Subject("default", "m", "main", CUDA)


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path):
    def opened(name="test"):
        place = tmp_path / f"{name}.db" if request.param == "sqlite" else request.getfixturevalue("postgres")()
        request.addfinalizer((database := Database(place)).close)
        return database

    return opened


@pytest.fixture
def database(connect):
    (opened := connect()).migrate()
    return opened


def ran(database, commit, outcome, branch="main", **fields):
    return store_job(database, "m", {CUDA: result(outcome)}, branch=branch, commit=commit, **fields)


def begin(database, worker, commit, **fields):
    queue_job(database, "m", [CUDA], branch="main", commit=commit, **fields)
    return queue.claim(database, worker, offer(CUDA), 600)


def state(database, branch="main", **labels):
    """The commit and the outcome. What is noted must be what a search through the runs finds."""
    noted, searched = (
        states.read(database, "default", branch, list(labels.items()), until=until) for until in (None, Place(2**62))
    )
    assert noted == searched
    return next(((one.shown.commit, one.shown.outcome) for one in noted.values()), None)


def since(database):
    streak = states.since(database, SUBJECT, Place(2**62), most=2)
    return streak.first.commit, streak.before and streak.before.commit


def test_only_a_judgement_of_a_newer_commit_ends_a_failure(database):
    for commit, outcome in (("v1", "pass"), ("v2", "mismatch"), ("v3", "error"), ("v4", "timeout")):
        ran(database, commit, outcome)
    ran(database, "v1", "pass")
    ran(database, "v5", "pass", "topic")
    ran(database, None, "pass", None)
    queue.cancel(database, queue_job(database, "m", [CUDA], branch="main", commit="v5"))
    for outcome in ("measured", "unavailable", "error", "inconclusive"):
        for commit in ("v4", "v6"):
            ran(database, commit, outcome, **{"checks": []} if outcome == "measured" else {})
            assert (state(database), since(database)) == (("v4", "timeout"), ("v2", "v1"))
    assert (state(database, "topic"), state(database, NO_BRANCH)) == (("v5", "pass"), (None, "pass"))
    ran(database, "v7", "pass")
    assert state(database) == ("v7", "pass")


def test_a_pass_that_tried_something_else_hides_no_failure_of_its_commit(database):
    stricter = [{"shapes": {"x": [8]}}, {"reference_model": file("1")}, {"base": {"model": file("1")}}]
    stricter += [{"expected": [file("2")]}, {"declared": {"outputs": [{"name": "y"}]}}, {"dataset": file("3")}]
    for commit, asked in enumerate(stricter):
        ran(database, f"v{commit}", "mismatch", **asked)
        ran(database, f"v{commit}", "pass")
        ran(database, f"v{commit}", "pass", **asked, checks=["signature"])
        assert state(database) == (f"v{commit}", "mismatch")
        ran(database, f"v{commit}", "pass", **asked, rule={"linf": 1})
        assert state(database) == (f"v{commit}", "pass")


def test_within_a_commit_only_a_new_model_ends_a_failure(database):
    for model, outcome, shown in (
        ("1", "pass", "pass"),
        ("2", "crash", "crash"),
        ("1", "pass", "crash"),
        ("3", "pass", "pass"),
    ):
        ran(database, "v1", outcome, model=file(model))
        assert state(database) == ("v1", shown)


def test_what_a_commit_left_open_is_named_beside_its_pass(database):
    for seed, outcome, later in ((1, "unavailable", None), (2, "pass", "unavailable"), (1, "pass", None)):
        ran(database, "v1", outcome, seed=seed)
        [found] = states.read(database, "default", "main").values()
        assert (found.later and found.later.outcome) == later


def test_measuring_ends_the_failure_of_a_job_that_checked_nothing(database):
    ran(database, "v1", "timeout", checks=[])
    ran(database, "v2", "measured", checks=[])
    assert state(database) == ("v2", "measured")
    ran(database, "v3", "timeout", checks=[])
    assert since(database) == ("v3", "v2")


def test_since_and_the_baseline_go_by_whole_commits(database):
    good = ran(database, "v0", "pass")
    for commit in ("v1", "v2", "v3"):
        last = [ran(database, commit, outcome, seed=n) for n, outcome in enumerate(("mismatch", "pass", "pass"))][-1]
    for most in range(1, 12):
        assert states.since(database, SUBJECT, Place(2**62), most).before.commit == "v0"

    def base(baseline, target=CUDA):
        spec = JobSpec(model=file("0"), name="m", targets=[target], baseline=baseline)
        return baselines.resolve(database, spec, bool).base.job

    assert [base("main"), base("main", "onnx:cpu"), base("v3"), base(last.id)] == [good.id, *[last.id] * 3]


def test_each_set_of_labels_has_its_own_state(database):
    wide = "".join(chr(0x1F300 + secrets.randbelow(700)) for _ in range(255))
    for outcome, labels in (("pass", {"a": wide, "b": "2"}), ("crash", {"b": "2"}), ("timeout", {"c": ""})):
        store_job(database, wide, {CUDA: result(outcome)}, branch=wide, labels=labels)
    found = [state(database, wide, **labels) for labels in ({}, {"a": wide}, {"b": "2"}, {"a": wide, "b": "2"})]
    assert [outcome for _, outcome in found] == ["timeout", "pass", "crash", "pass"]
    assert state(database, wide, b="2", c="") is None


def test_a_pass_that_turns_suspect_gives_the_failure_back(database):
    ran(database, "v1", "mismatch", labels={"a": "b"})
    workers.register(database, worker := uuid.uuid4().hex, offer(CUDA), 600)
    queue.finish(database, worker, begin(database, worker, "v2", labels={"a": "b"}), result())
    before = state(database), overview.activity(database)
    workers.record_canary(database, worker, CanaryResult(passed=False, message="It gave zeros."))
    assert (before[0], state(database), state(database, a="b")) == (("v2", "pass"), *[("v1", "mismatch")] * 2)
    assert overview.activity(database) != before[1]


def test_two_workers_that_finish_out_of_order_or_at_once(database):
    older, newer = begin(database, "slow", "v1"), begin(database, "quick", "v2")
    queue.finish(database, "quick", newer, result("crash"))
    queue.finish(database, "slow", older, result())
    assert (state(database), since(database)) == (("v2", "crash"), ("v2", "v1"))
    for round_ in range(8):
        claims = {"a": begin(database, "a", f"a{round_}"), "b": begin(database, "b", f"b{round_}")}
        outcomes, together = {"a": "pass", "b": "mismatch" if round_ % 2 else "error"}, Barrier(2)

        def finish(worker, claims=claims, outcomes=outcomes, together=together):
            together.wait()
            return queue.finish(database, worker, claims[worker], result(outcomes[worker]))

        with ThreadPoolExecutor(2) as pool:
            assert all(pool.map(finish, "ab"))
        assert state(database) == ((f"b{round_}", "mismatch") if round_ % 2 else (f"a{round_}", "pass"))


def test_an_upgrade_gives_the_states_that_the_runs_gave(database, connect):
    choose, outcomes = Random(0), ["pass", "pass", "mismatch", "measured", "error"]
    for _ in range(30):
        more = {"seed": choose.randrange(2), "labels": {"a": str(choose.randrange(2))}}
        ran(database, f"v{choose.randrange(6)}", choose.choice(outcomes), choose.choice(["main", None]), **more)
        assert state(database) or state(database, NO_BRANCH)
    nan = OutputResult(name="y", input_set="0", passed=False, nonfinite_mismatches=1)
    message = "first_run: output 'y' has 1 element where NaN or infinity does not match."
    found = result("mismatch", message=message, checks=[Check(name="first_run", outputs=[nan])])
    store_job(database, "nan", {CUDA: found})
    old, tables = connect("old"), (schema.jobs, schema.job_labels, schema.runs)
    with database.read() as source, old.write() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(files("normcheck_migrations")))
        command.upgrade(config, "0011")
        for table in tables:
            columns = [column for column in table.c if column.name not in ("tried", "nonfinite")]
            connection.execute(table.insert(), list(map(dict, source.execute(select(*columns)).mappings())))
    old.migrate(then=states.fill)
    with database.read() as one, old.read() as other:
        for query in (
            select(schema.states),
            select(schema.jobs.c["id", "tried"]),
            select(schema.runs.c["id", "nonfinite"]),
        ):
            assert set(one.execute(query)) == set(other.execute(query)) != set()


def test_the_default_branch_is_a_usual_one_or_else_the_first(database):
    for branch, expected in (
        ("prod", "prod"),
        (None, "prod"),
        ("topic", "prod"),
        ("master", "master"),
        ("main", "main"),
    ):
        ran(database, None, "pass", branch)
        assert overview.default_branch(database, "default") == expected
