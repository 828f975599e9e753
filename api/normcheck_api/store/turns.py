"""The order of the queue: by priority, then the project that has waited longest for a turn, then by age.

Turns are counted for each kind of worker apart, by its queue's name. So a project that keeps the GPUs busy loses no
turn on the NPUs.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, case, delete, exists, func, insert, select

from normcheck.schema.fleet import WorkerOffer
from normcheck_api.store.database import Database
from normcheck_api.store.schema import runs, turns

_LAST_TURNS = (
    select(turns.c.project, func.max(turns.c.number))
    .where(turns.c.queue == bindparam("queue"))
    .group_by(turns.c.project)
)
_TAKE = insert(turns)
# The columns of a run that decide its place.
PLACING = (runs.c.priority, runs.c.project, runs.c.number)


class Waiting(NamedTuple):
    """Queued runs of one project and one priority."""

    project: str
    priority: int
    runs: int
    # The number of the oldest, and how many are older than the run whose place is sought.
    first: int
    older: int


@dataclass(frozen=True)
class Order:
    """The order in which one kind of worker takes runs just now."""

    queue: str
    # A later turn has a higher number, and a project that has had none is missing.
    last_turns: Mapping[str, int]

    @classmethod
    def of(cls, connection: Connection, offer: WorkerOffer | None) -> "Order":
        if offer is None:
            return cls("", {})
        queue = offer.queue_name()
        return cls(queue, {project: last for project, last in connection.execute(_LAST_TURNS, {"queue": queue})})  # noqa: C416

    def columns(self) -> list[ColumnElement[Any]]:
        """Give the order for a query of runs."""
        turn = [case(dict(self.last_turns), value=runs.c.project, else_=0)] if self.last_turns else []
        return [runs.c.priority.desc(), *turn, runs.c.number]

    def key(self, run: Row[Any]) -> tuple[int, int, int]:
        """Give the same order for rows that have the columns `PLACING`."""
        return -run.priority, self.last_turns.get(run.project, 0), run.number

    def take_turn(self, connection: Connection, project: str) -> None:
        # Each turn is a new row, so that no claim waits for another.
        connection.execute(_TAKE, {"queue": self.queue, "project": project})

    def count_ahead(self, project: str, priority: int, waiting: list[Waiting]) -> int:
        """Count the runs that come before one of this project and priority, if no others arrive."""
        alike = [one for one in waiting if one.priority == priority]
        sizes, firsts = Counter[str](), dict[str, int]()
        for one in alike:
            sizes[one.project] += one.runs
            firsts[one.project] = min(one.first, firsts.get(one.project, one.first))
        rank = {name: (self.last_turns.get(name, 0), first) for name, first in firsts.items()}
        rounds = sum(one.older for one in alike if one.project == project)
        # Each other project has a turn in every earlier round, and those that stand before this one also in its round.
        others = sum(min(sizes[name], rounds + (rank[name] < rank[project])) for name in sizes if name != project)
        return sum(one.runs for one in waiting if one.priority > priority) + rounds + others


def forget_old(database: Database) -> None:
    """Remove all but each project's last turn."""
    later = turns.alias()
    is_old = exists().where(
        later.c.queue == turns.c.queue, later.c.project == turns.c.project, later.c.number > turns.c.number
    )
    old = select(turns.c.number).where(is_old).with_for_update(skip_locked=True, of=turns).correlate(None)
    with database.write() as connection:
        connection.execute(delete(turns).where(turns.c.number.in_(old)))
