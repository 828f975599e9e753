"""Planning a job on this machine, within the job's limits."""

from normcheck.engine.pickled_tensors import unpickled
from normcheck.errors import InputError
from normcheck.plan import Plan, make_plan
from normcheck.plan.size import refuse_oversized
from normcheck.sandbox.host import memory_limit_mb
from normcheck.sandbox.meter import Meter, OverLimitError
from normcheck.sandbox.supervision import Supervision
from normcheck.schema.spec import JobSpec, Locate


def plan_within_limits(spec: JobSpec, locate: Locate) -> Plan:
    """Plan a job on the user's own files. One that meets its limits in that, or is sure to later, is bad input."""
    try:
        plan = Meter(spec).call(lambda: make_plan(spec, unpickled(spec, locate, Supervision()), own_files=True))
    except OverLimitError as error:
        raise InputError(f"cannot plan {spec.model_name}: {error.message}") from None
    refuse_oversized(plan, memory_limit_mb(spec.memory_mb))
    return plan
