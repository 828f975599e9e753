"""Whether a model is broken on a target, and since when, as History and a run's page tell it."""

from collections.abc import Sequence
from typing import NamedTuple

from normcheck.schema.results import FAILURES, Job, Run
from normcheck_api.store import overview, states
from normcheck_api.store.commits import NO_BRANCH
from normcheck_api.store.database import Database
from normcheck_api.store.states import Ended, ModelState, Streak, Subject


class Story(NamedTuple):
    branch: str
    state: ModelState
    # None if no run has judged anything.
    streak: Streak | None


class Surroundings(NamedTuple):
    """What the other runs of its model and target say about one run."""

    # The failing commits that lead up to its own, if it failed and its commit still does.
    failing: Streak | None
    # The present state of its branch, unless the run is that, and of the default branch.
    now: list[Story]


def story_of(
    database: Database, subject: Subject, state: ModelState, most: int = 50, ended: Sequence[Ended] = ()
) -> Story:
    if state.judged is None:
        return Story(subject.branch, state, None)
    # The search gives up within a commit of thousands of runs.
    streak = states.since(database, subject, state.newest.place, most, ended) or Streak(state.judged, None, is_cut=True)
    return Story(subject.branch, state, streak)


def surroundings(database: Database, job: Job, run: Run) -> Surroundings:
    assert job.project
    own = Subject(job.project, job.name, branch_of(job), run.target)
    failing, now = None, []
    if run.outcome in FAILURES:
        failing = states.since(database, own, overview.place_of(database, job.id))
    for branch in dict.fromkeys([own.branch, overview.default_branch(database, job.project)]):
        state = states.read(database, job.project, branch, name=job.name).get((job.name, run.target))
        if state and state.judged and state.judged.id != run.id:
            now.append(story_of(database, own._replace(branch=branch), state))
    return Surroundings(failing if failing and failing.first.fails else None, now)


def branch_of(job: Job) -> str:
    return job.branch if job.branch and not job.dirty else NO_BRANCH
