"""What a model's graph needs of its inputs, worked out from its sketch with no runtime: sizes, values and branches."""

from functools import lru_cache
from typing import NamedTuple

from normcheck.flow.branches import Fork, forks
from normcheck.flow.rehearsal import Rehearser
from normcheck.flow.roles import Roles
from normcheck.flow.uses import Links
from normcheck.formats.sketch import Sketch


class Flow(NamedTuple):
    """The three views of one sketch."""

    rehearser: Rehearser
    roles: Roles
    forks: list[Fork]


@lru_cache(maxsize=4)
def flow_of(sketch: Sketch) -> Flow:
    """It is kept, since every input set of a job and every point of its sweep asks about the same sketch."""
    links = Links(sketch)
    found = forks(links)
    conditions = frozenset(name for fork in found if fork.inputs for name in fork.tensors)
    return Flow(Rehearser(sketch, conditions), Roles(links), found)
