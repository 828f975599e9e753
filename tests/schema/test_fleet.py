"""Which worker can take which run."""

import pytest

from normcheck import Options
from normcheck.sandbox.host import this_host
from normcheck.schema.fleet import FEATURES, Device, WorkerOffer, can_serve, needs
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target

GPU, CPU = "onnxruntime:webgpu", "onnxruntime:cpu"
MODEL = {"filename": "m.onnx", "sha256": "0" * 64}


def offer(name, target=GPU, software=False, features=FEATURES):
    devices = [Device(target=target, kind=Target.parse(target).device_type.kind, available=True, software=software)]
    return WorkerOffer(name=name, host=this_host(), devices=devices, references=devices, features=features)


def takers(online, target=GPU, **options):
    wanted = needs(JobSpec(model=MODEL, targets=[target], **options), Target.parse(target), None, online)
    return [one.name for one in online if can_serve([one], wanted)]


def test_a_job_goes_to_a_real_device_unless_it_allows_software():
    fleet = [offer("real"), offer("emulated", software=True)]
    assert takers(fleet) == ["real"]
    assert takers(fleet, allow_software=True) == ["real", "emulated"]


def test_a_software_device_that_is_alone_takes_the_run_to_say_why_it_is_unavailable():
    assert takers([offer("emulated", software=True)]) == ["emulated"]


def test_a_worker_without_the_defaults_on_placement_serves_only_its_cpu():
    fleet = [offer("gpu", features=[]), offer("cpu", CPU, features=[])]
    assert (takers(fleet), takers(fleet, allow_software=True), takers(fleet, CPU)) == ([], [], ["cpu"])


def test_a_worker_that_would_not_compare_answers_takes_no_job_with_another_base_model():
    fleet, base = [offer("old", CPU, features=[]), offer("new", CPU)], {"model": MODEL | {"sha256": "1" * 64}}
    assert (takers(fleet, CPU, base=base), takers(fleet, CPU, base=base, checks=[])) == (["new"], ["old", "new"])
    assert takers(fleet, CPU, base={"model": MODEL}) == ["old", "new"]


@pytest.mark.parametrize(
    ("given", "fallback"), [({}, "shapes"), ({"allow_fallback": True}, "any"), ({"allow_fallback": False}, "none")]
)
def test_what_may_fall_back_survives_both_ways_of_writing_a_job(given, fallback):
    spec = JobSpec.of(Options(**given), {"model": MODEL, "target": [GPU]})
    for brief in (True, False):
        assert JobSpec.model_validate_json(spec.model_dump_json(exclude_defaults=brief)).fallback == fallback


def test_the_two_flags_on_fallback_exclude_each_other():
    with pytest.raises(ValueError, match="contradict"):
        Options(allow_fallback=False, allow_arithmetic_fallback=True)
