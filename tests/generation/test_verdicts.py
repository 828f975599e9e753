"""Whole runs of a tiny decoder: what is right passes, and each fault is put at its step."""

import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from normcheck.engine.preparation import prepare
from normcheck.engine.run import run_targets
from normcheck.expect.sharing import borrowing, making
from normcheck.sandbox import decoding
from normcheck.schema.targets import Target
from support import decoders
from support.decoders import decoder, quantised, weights
from support.running import check_named, cli, plan_of


def where(run):
    wrong = run.generation.first_wrong
    return run.outcome, wrong and (wrong.check, wrong.prompt, wrong.step)


def reproduces(diagnosis):
    return cli(*shlex.split(diagnosis.command)[1:], cwd=diagnosis.reproducer).returncode == 1


def test_a_right_model_passes_and_writes_what_its_formula_does(original, generate):
    run = generate(original, "onnxruntime:cpu", time=0.02, profile=True)
    assert run.outcome == "pass"
    assert {check.name for check in run.checks if check.passed} == {"signature", "first_run", "repeat", "cache"}
    assert "openvino:cpu confirms" in run.message
    generation, prompts = run.generation, plan_of(original, "openvino:cpu", generate=8).language.prompts
    written = [list(map(int, one.text.split())) for one in generation.texts]
    assert written == [decoders.greedy(weights(), prompt.tokens, 8) for prompt in prompts]
    assert (len(generation.token_ms), generation.prompt_tokens, generation.divergence.agreement) == (7, 12, 1)
    later = np.reshape(run.latency.samples_ms, (-1, 7))
    assert generation.tokens_per_s == pytest.approx(np.median(7000 / later.sum(1)))
    assert min(generation.first_token_ms, generation.peak_memory_mb, len(run.profile)) > 0


def test_f16_passes_with_its_cache_on_a_gpu(original, generate, tmp_path):
    model = convert_float_to_float16(onnx.load(original))
    OnnxModel.graph_topological_sort(model.graph)
    onnx.save(model, tmp_path / "f16.onnx")
    assert generate(tmp_path / "f16.onnx").outcome == "pass"
    run = generate(tmp_path / "f16.onnx", "onnxruntime:webgpu,precision=f16", allow_software=True, allow_fallback=True)
    if run.outcome == "unavailable" or run.environment.placement.get("webgpu", 0) < 20:
        pytest.skip(f"WebGPU does not compute in f16 here: {run.message}")
    assert (run.outcome, check_named(run, "cache").passed) == ("pass", True)
    assert run.worst_norms().l2_rel > 1e-4


@pytest.mark.parametrize(
    ("fault", "step", "words"), [("position", 3, "position"), ("mask", 3, "mask"), ("update", 4, "not updated")]
)
def test_a_fault_of_the_cache_is_put_at_its_step_and_node(fault, step, words, generate, tmp_path):
    run = generate(decoder(tmp_path / "m.onnx", fault=fault, when=14), diagnose=True)
    assert where(run) == ("mismatch", ("cache", 1, step))
    assert check_named(run, "first_run").passed  # the reference has the same fault
    assert (run.diagnosis.step, run.diagnosis.nodes) == ("m.onnx", ["planted"])
    assert words in run.diagnosis.message
    assert fault != "position" or reproduces(run.diagnosis)


def test_a_cache_that_does_not_grow_is_a_mismatch_though_the_reference_raises_on_it(generate, tmp_path):
    run = generate(decoder(tmp_path / "m.onnx", fault="growth"))
    assert where(run) == ("mismatch", ("cache", 1, 1))
    assert "present.1.key" in run.message


@pytest.mark.parametrize("is_stateful", [False, True])
def test_what_stays_from_one_prompt_is_found_in_the_next(is_stateful, original, generate, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_LEAK", "1")
    model = decoders.stateful(original, tmp_path / "m.xml") if is_stateful else original
    run = generate(model, "planted:cpu", diagnose=not is_stateful)
    assert where(run) == ("mismatch", ("repeat", 2, 1))
    assert is_stateful or (run.diagnosis.step == "planted:cpu" and reproduces(run.diagnosis))


@pytest.mark.parametrize(("fault", "check"), [(None, None), ("update", "cache"), ("unused slots", "repeat")])
def test_a_model_that_takes_one_token_at_a_time_has_its_cache_checked_too(fault, check, generate, tmp_path):
    run = generate(decoder(tmp_path / "m.onnx", slots=31, per_call=1, fault=fault))
    assert (run.outcome, run.generation.first_wrong and run.generation.first_wrong.check) == (
        "mismatch" if fault else "pass",
        check,
    )


def test_a_fault_that_longer_calls_share_shows_against_a_single_call(generate, tmp_path):
    run = generate(
        decoder(tmp_path / "m.onnx", slots=28, per_call=4, fault="position"), checks=["cache"], diagnose=True
    )
    wrong = run.generation.first_wrong
    assert (run.outcome, wrong.check, run.diagnosis.step) == ("mismatch", "cache", "m.onnx")


def test_a_cache_that_no_step_read_has_not_passed(generate, tmp_path):
    run = generate(decoder(tmp_path / "m.onnx", fault="position"), generate=1, checks=["cache"])
    assert (run.outcome, check_named(run, "cache").skipped) == ("inconclusive", True)


def test_a_loose_limit_accepts_a_noisy_device_and_no_wrong_cache(original, generate, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", '{"tanh1": [1.01, 0]}')
    assert generate(original, "planted:cpu", rule={"linf": 100}).outcome == "pass"
    faulty = decoder(tmp_path / "m.onnx", fault="position", when=14)
    assert where(generate(faulty, "planted:cpu", rule={"linf": 100})) == ("mismatch", ("cache", 1, 3))


@pytest.mark.parametrize("last_only", [False, True])
def test_a_late_fault_gets_its_step_where_the_whole_pass_is_kept_small(last_only, generate, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_PASS_BYTES", 0)
    monkeypatch.setattr(decoding, "_LEAST_ROWS", 5)
    path = decoder(tmp_path / "m.onnx", fault="position", when=22, last_only=last_only)
    assert where(generate(path, generate=20, checks=["cache"])) == ("mismatch", ("cache", 1, 11))
    assert generate(path, generate=11, checks=["cache"]).outcome == "pass"


def test_a_wrong_kernel_is_handed_to_the_diagnosis(original, generate, monkeypatch):
    monkeypatch.setenv("PLANTED", '{"tanh1": [1.001, 0]}')
    run = generate(original, "planted:cpu", diagnose=True)
    assert where(run) == ("mismatch", ("first_run", 1, 0))
    assert (run.diagnosis.step, run.diagnosis.nodes) == ("planted:cpu", ["tanh1"])
    assert run.diagnosis.reproducer


def test_a_stateful_model_is_no_witness_for_itself(original, generate, tmp_path):
    model = decoders.stateful(original, tmp_path / "m.xml")
    alone = generate(model)
    assert (alone.outcome, check_named(alone, "cache").passed) == ("inconclusive", True)
    assert generate(model, original=original).outcome == "pass"
    faulty = decoders.stateful(decoder(tmp_path / "f.onnx", fault="position", when=14), tmp_path / "f.xml")
    assert where(generate(faulty)) == ("mismatch", ("cache", 1, 3))


def test_two_models_are_judged_by_kl_on_the_references_tokens(original, generate, tmp_path):
    coarse, fine = (decoder(tmp_path / f"{bits}.onnx", found=quantised(weights(), bits)) for bits in (4, 8))
    assert generate(fine, original=original).outcome == "pass"
    run = generate(coarse, original=[fine, original], rule={"cosine": 0.5}, diagnose=True, diagnose_time=0.01)
    assert (run.outcome, run.diagnosis.step) == ("mismatch", "4.onnx")
    divergences, prompts = [], plan_of(original, "openvino:cpu", generate=8).language.prompts
    for prompt in (one.tokens for one in prompts):
        text = prompt + decoders.greedy(weights(), prompt, 7)
        p, q = (np.exp(decoders.logits(w, text)[-8:]) for w in (weights(), quantised(weights(), 4)))
        p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
        divergences.append((p * np.log(p / q)).sum(1))
    assert run.generation.divergence.kl_by_step == pytest.approx(np.mean(divergences, 0), rel=1e-3)
    worst = run.generation.texts[0]
    ours = decoders.greedy(quantised(weights(), 4), prompts[worst.number - 1].tokens, 8)
    assert list(map(int, worst.text.split())) == ours
    assert len(worst.text[: worst.shared].split()) == worst.first_difference
    assert worst.text.split()[worst.first_difference] != worst.reference_text.split()[worst.first_difference]


def test_the_gate_times_both_figures_and_compares_the_answers(original, generate, tmp_path):
    files, options = {"base_model": decoder(tmp_path / "base.onnx", found=weights(1))}, {"time": 0.01, "margin": 50}
    run = generate(original, "onnxruntime:cpu", files=files, checks=["first_run"], compare_time=0.01, **options)
    paired = run.comparison
    assert (run.outcome, paired.answers.changed) == ("mismatch", True)
    assert paired.low < paired.ratio < paired.high
    assert paired.first_token.low < paired.first_token.ratio < paired.first_token.high


def test_another_machine_can_do_all_of_the_references_work(original, supervision, tmp_path, monkeypatch):
    (data := tmp_path / "texts.jsonl").write_text('{"input_ids": [4, 8, 15, 16, 23, 42]}')
    plan = plan_of(original, "onnxruntime:cpu", {"dataset": data}, generate=3)
    targets, steps = [Target.parse("onnxruntime:cpu")], []
    with making(tmp_path / "shared.zip", "maker"):
        prepare(plan, targets, supervision)
    monkeypatch.setenv("NORMCHECK_CACHE_DIR", str(tmp_path / "empty"))
    with borrowing(tmp_path / "shared.zip"):
        [run] = run_targets(plan, targets, replace(supervision, progress=steps.append))
    assert run.device_check.outcome == "pass"
    assert set(filter(lambda step: "loading" in step, steps)) == {"onnxruntime:cpu: loading the model"}


def test_rounding_on_a_16_bit_device_is_no_damage_to_the_model(generate, tmp_path):
    # As in GPT-2, all logits share a large offset, so 16 bits hold their differences coarsely.
    found = weights()
    found["head"] += found["head"][:, :1] * 32
    original, same = (decoder(tmp_path / f"{n}.onnx", found=found, position_ids=n) for n in (False, True))
    run = generate(same, "planted:cpu,precision=bf16", original, checks=["first_run"])
    assert (run.outcome, run.generation.divergence.kl > run.generation.divergence.kl_limit) == ("pass", True), (
        run.message
    )
    other = decoder(tmp_path / "other.onnx", found=found | {"o1": -found["o1"]})
    assert generate(other, "planted:cpu,precision=bf16", original, checks=["first_run"]).outcome == "mismatch"
