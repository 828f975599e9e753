import pytest

from normcheck.sandbox import sampling
from normcheck.sandbox.sampling import percentile
from normcheck.sandbox.supervision import Child
from support import models
from support.running import run_one


@pytest.mark.parametrize(("rank", "needed"), [(50, 1), (90, 64), (99, 662)])
def test_a_percentile_needs_enough_samples(rank, needed):
    assert percentile(list(range(needed - 1)), rank) is None
    assert percentile(list(range(needed)), rank) == pytest.approx((needed - 1) * rank / 100)


@pytest.mark.parametrize(("call_seconds", "warmup", "count"), [(1 / 64, 13, 51), (3, 1, 5), (2**-17, 26215, 10_000)])
def test_warm_up_is_not_sampled(call_seconds, warmup, count, monkeypatch):
    calls = []
    monkeypatch.setattr(sampling, "perf_counter", lambda: len(calls) * call_seconds)
    assert sampling.sample(lambda: calls.append(1), 1) == (warmup, [round(call_seconds * 1000, 6)] * count)


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_only_what_is_timed_lets_its_threads_spin(seconds, tmp_path, monkeypatch):
    setups, ask = [], Child.ask
    monkeypatch.setattr(Child, "ask", lambda *what, **how: setups.append(how.get("setup")) or ask(*what, **how))
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path))
    assert run_one(models.two_outputs(tmp_path / "m.onnx"), "onnxruntime:cpu", time=seconds).outcome == "pass"
    assert {(setup["as_truth"], setup["timed"]) for setup in setups if setup} == {(True, False), (False, bool(seconds))}
