"""Finding what is at fault in a failed generation. The first wrong step becomes an ordinary run, where it can."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from normcheck.diagnosis.cache import LONGEST_TEXT, explain_cache
from normcheck.diagnosis.recorded_steps import StepCall, record_steps
from normcheck.diagnosis.replay import write_replay
from normcheck.engine.generation.checks import RunCall, check_steps
from normcheck.engine.metrics import plain_runtime
from normcheck.errors import InputError
from normcheck.formats import onnx
from normcheck.judge.generation import OPENING, place
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.plan.pairing import with_original
from normcheck.plan.samples import Sample
from normcheck.sandbox.meter import diagnosing
from normcheck.sandbox.supervision import RunError, Supervision
from normcheck.schema.options import CheckName, Declared, Rule
from normcheck.schema.results import Diagnosis, RunResult, WrongStep
from normcheck.schema.targets import Target


def as_one_call(plan: Plan, call: StepCall, label: str) -> Plan:
    """An ordinary plan that has one step's inputs, with its cache, as its only sample."""
    changes = {"generate": None, "checks": ["first_run"], "time": 0, "rule": Rule(), "declared": Declared()}
    shapes = {name: array.shape for name, array in call.inputs.items()}
    spec, samples = plan.spec.model_copy(update=changes), [Sample(label, call.inputs)]
    return Plan(spec, plan.locate, call.model, reference=plain_runtime(call.model), samples=samples, shapes=shapes)


def _logits_against(plan: Plan, original: Model) -> Plan:
    """One call's plan against an original. Only the logits count, since their caches may differ."""
    logits = list(plan.model.outputs)[:1]
    alone = replace(plan, model=plan.model.returning(logits), spec=plan.spec.model_copy(update={"outputs": logits}))
    return replace(with_original(alone, original), reference=plain_runtime(original))


def diagnose(
    result: RunResult,
    plan: Plan,
    target: Target,
    tokens: Mapping[int, list[int]],
    run: RunCall,
    supervision: Supervision,
    reproducers: Path | None,
) -> Diagnosis | None:
    """The diagnosis of a wrong step, or of a perplexity that rose against the original's."""
    assert result.generation
    if wrong := result.generation.first_wrong:
        return Blame(plan, target, wrong, tokens, run, supervision).find(reproducers)
    if plan.original and any(metric.passed is False for metric in result.metrics[-1:]):
        # Perplexity has no wrong step, so the first stands for all.
        first = WrongStep(check="first_run", prompt=1, step=0, position=result.generation.prompt_tokens - 1)
        return Blame(plan, target, first, tokens, run, supervision).in_one_call(plan.original)
    return None


class Blame:
    """One failed run. `tokens` are those that each prompt's steps were fed."""

    def __init__(
        self,
        plan: Plan,
        target: Target,
        wrong: WrongStep,
        tokens: Mapping[int, list[int]],
        run: RunCall,
        supervision: Supervision,
    ) -> None:
        assert plan.language
        self._plan, self._language, self._target, self._wrong, self._run = plan, plan.language, target, wrong, run
        self._supervision = supervision.within(plan.spec).doing("looking for the cause")
        self._prompt, self._tokens = plan.language.prompts[wrong.prompt - 1], tokens.get(wrong.prompt - 1, [])
        number = wrong.prompt - 1
        if wrong.position < len(self._prompt.tokens) - 1 + wrong.step:
            number, self._tokens = OPENING, tokens[OPENING]
        # The tokens of step 0.
        self._start, self._number = self._prompt.tokens[: wrong.position - wrong.step + 1], number
        self._where, self._plain = place(number, wrong.step), plain_runtime(plan.model)
        self._clock = supervision.turns.clock
        self._deadline = self._clock() + plan.spec.diagnose_time
        self._calls: dict[int, StepCall] | None = None

    def find(self, reproducers: Path | None) -> Diagnosis:
        started, check = self._clock(), self._wrong.check
        diagnosis = Diagnosis(cause="unknown", message=f"Nothing more was found about {self._where}.")
        replay = self._narrowed(check)
        try:
            with diagnosing(self._plan.spec.diagnose_time):
                diagnosis = self._against_reference() if check == "first_run" else self._against_itself(replay)
        except RunError as error:
            if error.outcome == "cancelled":
                raise
            diagnosis.message = f"The model could not be taken apart: {error.message}"
        if not diagnosis.reproducer:
            with suppress(OSError):
                write_replay(diagnosis, replay, self._target, reproducers)
        diagnosis.seconds = round(self._clock() - started, 2)
        return diagnosis

    def _narrowed(self, check: CheckName) -> Plan:
        """The plan with only what its failure takes. A mean over steps takes them all, and a leak two prompts."""
        plan, language, wrong = self._plan, self._language, self._wrong
        spec = plan.spec.model_copy(update={"checks": [check], "time": 0, "dataset": None})
        if check == "first_run" and plan.original:
            return replace(plan, spec=spec, language=replace(language, texts=None))
        if check in ("cache", "first_run"):
            # One more step, so that the whole text is longer than what the wrong step has seen.
            few = replace(language, prompts=[self._prompt], steps=min(wrong.step + 2, language.steps), texts=None)
        else:
            first, *others = language.prompts
            few = replace(language, prompts=[first, *others[-1:]], texts=None)
        if plan.original:  # the limits were meant for the distance to that
            spec = spec.model_copy(update={"rule": Rule()})
        return replace(plan, spec=spec, original=None, between=(), reference=self._plain, language=few)

    def _against_itself(self, replay: Plan) -> Diagnosis:
        """The fault is the model's if a plain runtime shows it too."""
        model, plain, is_leak = self._plan.model, self._plain, self._wrong.check != "cache"
        what = "lets one prompt change the next" if is_leak else f"goes wrong with its cache at {self._where}"
        if plain and check_steps(replay, plain, self._supervision, confirm=False).result.outcome == "mismatch":
            alone = (
                "No other runtime reads it." if plain.kernels == self._target.kernels else f"It does on {plain} too."
            )
            wiring = model.parts[-1].wiring
            slots = " Its mask may not hide the unused slots." if is_leak and wiring and wiring.slots else ""
            diagnosis = Diagnosis(cause="unknown", step=model.filename, witness=str(plain), message="")
            self._add_node(diagnosis)
            diagnosis.message = f"{model.filename} {what}. {alone}{slots} {diagnosis.message}".rstrip()
            return diagnosis
        found = None if is_leak else self.in_one_call()
        message = f"{self._target} {what}" + (f", and {plain} does not." if plain else ".")
        return found or Diagnosis(
            cause="nondeterministic" if is_leak else "unknown", step=str(self._target), message=message
        )

    def _add_node(self, diagnosis: Diagnosis) -> None:
        model, wrong, wiring = self._plan.model, self._wrong, self._plan.model.wiring
        assert wiring
        is_plain = wiring.carried and not (
            model.partner or wiring.has("branch") or wiring.slots or wiring.tokens_per_call
        )
        if wrong.check == "cache" and wrong.step and model.format is onnx.FORMAT and is_plain and self._plain:
            text = self._prompt.tokens + self._tokens[: wrong.step]
            # Such as a step that raises on its cache, or a tensor that is no array.
            with suppress(RunError, InputError):
                if len(text) <= LONGEST_TEXT and (call := self._recorded().get(wrong.step)):
                    explain_cache(diagnosis, call, text, self._plain, self._supervision)

    def _against_reference(self) -> Diagnosis:
        plan, target = self._plan, self._target
        if not plan.original:
            message = f"{target} is wrong at {self._where}, but right on that step's inputs with the reference's cache."
            return self.in_one_call() or Diagnosis(cause="unknown", step=str(target), message=message)
        # From the original on, the first model that fails on a plain runtime is at fault.
        before, spec = plan.original, plan.spec.model_copy(update={"checks": ["first_run"], "time": 0})
        for model in (*reversed(plan.between), plan.model):
            runtime = plain_runtime(model)
            if runtime is None or (model is plan.model and runtime.kernels == target.kernels):
                break
            checked = check_steps(replace(plan, spec=spec, model=model), runtime, self._supervision, confirm=False)
            if checked.result.outcome == "mismatch":
                break
            before = model
        else:
            message = f"{plan.model.filename} is within the limits on {self._plain}, and beyond them on {target}."
            cause = "unknown" if target.precision == "f32" else "precision"
            return self.in_one_call() or Diagnosis(cause=cause, step=str(target), message=message)
        message = f"{model.filename} departs from {before.filename} at {self._where}."
        found = self.in_one_call(before) if model is plan.model else None
        return found or Diagnosis(
            cause="unknown", step=model.filename, witness=runtime and str(runtime), message=message
        )

    def in_one_call(self, original: Model | None = None) -> Diagnosis | None:
        """The diagnosis of the wrong step as an ordinary run. A cache may have gone wrong before the logits did."""
        steps = sorted(self._recorded(), reverse=True)
        for step in steps[:1] if original else steps:
            call, seconds = self._recorded()[step], self._deadline - self._clock()
            if seconds <= 0:
                break
            plan = as_one_call(self._plan, call, place(self._number, step))
            plan = replace(plan, spec=plan.spec.model_copy(update={"diagnose_time": seconds}))
            with suppress(InputError):  # the original takes its cache otherwise
                if original:
                    plan = _logits_against(plan, original.parts[-1 if step else 0])
                result = self._run(plan)
                if result.outcome in ("mismatch", "crash") and (found := result.diagnosis):
                    found.message = f"At {plan.first_sample().label}: {found.message}"
                    return found
        return None

    def _recorded(self) -> dict[int, StepCall]:
        """The calls of the wrong step, the one before it and the first. A stateful model's have no cache to replay."""
        model, step = self._plan.model, self._wrong.step
        if self._calls is None:
            self._calls = {}
            if self._plain and not any(part.wiring and part.wiring.stateful for part in model.parts):
                wanted, text = {step, max(step - 1, 0), 0}, (self._start, self._tokens)
                self._calls = record_steps(model, self._plain, *text, wanted, self._supervision)
        return self._calls
