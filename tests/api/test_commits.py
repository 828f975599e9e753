"""The order of commits, which baselines, history and states follow, on SQLite and on Postgres."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import pytest
from sqlalchemy import update

from normcheck.schema.spec import JobSpec
from normcheck_api.service import Service
from normcheck_api.settings import Settings
from normcheck_api.store import baselines, jobs, overview, schema, states
from support.in_process import ADMIN, Lab


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def lab(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("commits")
    url = request.getfixturevalue("postgres")() if request.param == "postgres" else None
    with closing(Service.open(Settings(data_dir=folder, database_url=url, admin_token=ADMIN))) as service:
        yield Lab(service, folder)


def test_baselines_and_history_follow_the_order_of_commits(lab):
    http, (c1, c2, c3) = lab.token("order"), (digit * 40 for digit in "abc")
    early = lab.passed(http, 5, branch="experiment", commit=c2)
    slow, head = lab.send(http, branch="main", commit=c1), lab.passed(http, 2, branch="main", commit=c2)
    first = lab.finish(slow)
    again = lab.passed(http, branch="main", commit=c1[:8])
    rerun = lab.finish(http.post(f"/ui/jobs/{first}/rerun").json())
    lab.passed(http, 5, branch="experiment", commit=c2)
    dirty = lab.passed(http, 5, query={"dirty": True}, branch="main", commit=c2)
    lab.finish(http.post(f"/ui/jobs/{dirty}/rerun").json())
    suspect = lab.passed(http, 5, branch="main", commit=c3)
    assert lab.base(http) == suspect
    with lab.database.write() as connection:
        connection.execute(update(schema.runs).where(schema.runs.c.job_id == suspect).values(suspect=True))
        kept = set(connection.scalars(baselines.current().where(schema.jobs.c.project == "order")))
    assert [lab.base(http, text) for text in ("main", c2[:7], c1, c3, suspect)] == [head, head, rerun, None, None]
    assert (head in kept, early in kept, len(kept)) == (True, False, 2)

    [series], found, cursor = http.get("/series").json()["series"], [], {}
    while cursor is not None:
        page = http.get(f"/series/{series['id']}", params={"branch": "main", "limit": 2} | cursor).json()
        found, cursor = page["points"] + found, page["next_cursor"] and {"cursor": page["next_cursor"]}
    assert [point["job_id"] for point in found] == [first, again, rerun, head, suspect]
    ticks = re.search(r'"ticktext": (\[.*?\])', http.get("/ui/history?name=model.onnx&branch=main").text)[1]
    assert list(dict.fromkeys(tick[0] for tick in json.loads(ticks))) == ["c", "b", "a"]


def test_a_commit_that_is_sent_late_goes_before_the_later_ones(lab):
    http = lab.token("late")

    def send(made, branch="main"):
        return lab.send(http, query={"committed_at": made}, branch=branch, commit=f"c{made}")

    sent = {made: send(made) for made in (2, 6, 5, 3, 4, 1)}
    for made, newest in ((1, 1), (3, 3), (2, 3), (5, 5), (4, 5), (6, 6)):
        lab.finish(sent[made])
        lab.finish(send(min(made, 2)))
        assert lab.base(http) == lab.base(http, f"c{newest}") is not None
    lab.finish(send(2**40))
    assert lab.finish(send(7)) == lab.base(http)

    newer, older = send(9, "topic"), send(8, "topic")
    assert lab.state(newer) == "queued"
    send(10, "topic")
    assert lab.state(newer) == lab.state(older) == "cancelled"


def test_a_branchs_matrix_shows_its_newest_commit(lab):
    http, labels = lab.token("matrix"), [("a", "1"), ("b", "2")]

    def send(made):
        return lab.send(http, query={"committed_at": made}, branch="main", commit=f"c{made}", label=["a=1", "b=2"])

    def shown(branch):
        found = (states.read(lab.database, "matrix", branch, labels[:count]) for count in range(3))
        return {state.judged.id for cells in found for state in cells.values()}

    head, late, again = send(2), send(1), send(1)
    for job in (late, head, again):
        lab.finish(job)
    assert shown("main") == {head["runs"][0]["id"]}
    lab.finish(repeated := send(2))
    assert shown("main") == {repeated["runs"][0]["id"]}


def test_the_rerun_of_a_job_with_no_commit_keeps_its_place(lab):
    http = lab.token("no commits")
    old, new = (lab.passed(http, factor, branch="main") for factor in (1, 2))
    lab.finish(http.post(f"/ui/jobs/{old}/rerun").json())
    assert lab.base(http) == new


def test_a_pull_requests_new_commit_cancels_only_what_it_replaces(lab):
    http = lab.token()

    def send(commit, branch="topic", query=None, **fields):
        return lab.send(http, query=query, **{"project": "queue", "branch": branch, "commit": commit} | fields)

    started = send("c0")
    lab.claim(started)
    old = send("c1")
    spared = [send("c1", name="other"), send("c1", project="elsewhere"), send("c1", "topic2")]
    spared += [send("c1", query={"dirty": True}), send("c1", "main"), send("c2", "main")]
    spared += [send("c1", "live", {"default_branch": "live"}), send("c2", "live")]
    spared += [send(commit, "pushed", {"pull_request": False}) for commit in ("c1", "c2")]
    spared += [send("c1", project="default"), lab.send(lab.token(), branch="topic", commit="c2")]
    assert lab.state(old) == "queued"
    spared += [send("c2"), send("c0"), send("c1"), send("c2")]
    assert (lab.state(old), lab.state(started)) == ("cancelled", "running")
    assert [lab.state(job) for job in spared] == ["queued"] * len(spared)


def test_jobs_that_bring_one_commit_at_once_share_its_place(lab):
    spec = JobSpec(model={"filename": "m", "sha256": "0" * 64}, targets=["mnn:cpu"], project="at once", branch="main")
    for commit in ("c1", "c2", "c3"):
        together = Barrier(4)

        def send(_, commit=commit, together=together):
            together.wait()
            return jobs.create(lab.database, spec.model_copy(update={"commit": commit}), None, [], 600, None).id

        with ThreadPoolExecutor(4) as pool:
            assert len({overview.place_of(lab.database, job) for job in list(pool.map(send, range(4)))}) == 1
