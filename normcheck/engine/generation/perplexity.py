"""Perplexity on a data set: the target's against its references', on the gate of all metrics."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic

import numpy as np

from normcheck.datasets.base import Item
from normcheck.datasets.files import printable
from normcheck.engine.evaluation import Rival, rivals_of
from normcheck.engine.metrics import conclude_by, unreadable_findings
from normcheck.execute.generation import open_generator
from normcheck.expect.generation import kept_answers
from normcheck.expect.predictions import Predicted
from normcheck.judge.intervals import LEAST_SAMPLES
from normcheck.judge.tally import Tally, outcome_of
from normcheck.metrics.base import GROUPS
from normcheck.plan import Plan
from normcheck.plan.language import Language
from normcheck.sandbox.decoding import Decoding
from normcheck.sandbox.session import Session
from normcheck.sandbox.supervision import RuntimeRaisedError, Supervision
from normcheck.schema.results import DataSetUse, DeviceCheck, MetricResult, RunResult
from normcheck.schema.targets import Target

_LEAST_PIECE, _MOST_NAMED, _PREVIEW_TOKENS = 8, 100, 32


def add_perplexity(
    result: RunResult, plan: Plan, target: Target, supervision: Supervision, *, decides_alone: bool
) -> None:
    """Measure the target on the texts, and give the run the worst outcome of its checks and its metrics.

    If it `decides_alone`, a pass against another model needs no verdict of the checks.
    """
    language = plan.language
    assert language
    assert language.texts
    assert result.outcome
    sizes = [(index, len(tokens) - 1) for index, tokens in language.windows()]
    result.dataset = use = _use(plan, language, sum(size for _, size in sizes))
    result.device_check = device = DeviceCheck(outcome=result.outcome, message=result.message or "")
    if device.outcome not in ("pass", "measured", "inconclusive", "mismatch"):
        return

    # Too few texts would give the gate too few samples, so then each counts as several pieces.
    piece = language.window if len(sizes) >= LEAST_SAMPLES else max(sum(n for _, n in sizes) // GROUPS, _LEAST_PIECE)
    rivals = rivals_of(plan, target, supervision)
    names: list[str | None] = [str(one) for one in rivals]
    tallies = [Tally("perplexity", (), {}, name, labelled=True) for name in names or [None]]
    with ExitStack() as stack:
        theirs = [stack.enter_context(losses_of(rival, plan, supervision)) for rival in rivals]
        generator = stack.enter_context(open_generator(plan, Session(target, supervision.within(plan.spec))))
        started = monotonic()
        for (index, [ours]), *others in zip(_losses(language, supervision, generator), *theirs, strict=True):
            for start in range(0, len(ours), piece):
                for tally, other in zip(tallies, others or [None], strict=True):
                    part = slice(start, start + piece)
                    tally.update(Item(index, np.array(0)), ours[part], other and other.predictions[0][part])
        use.samples_per_second = use.samples / (monotonic() - started)
        generator.confirm_placement()
    result.metrics = [_result(tally, plan, language) for tally in tallies]
    findings = [(outcome_of(metric), metric.message) for metric in result.metrics]
    findings += unreadable_findings(use)
    against = [str(one) for one in rivals if one.model is not plan.model and decides_alone]
    if device.outcome == "inconclusive" and any(one.passed and one.against in against for one in result.metrics):
        device.outcome = "measured"
        device.message = f"The checks have no verdict, so only the metric checks the target. {device.message}"
    elif device.outcome in ("mismatch", "inconclusive"):
        findings.append((device.outcome, device.message))
    conclude_by(result, findings)


@contextmanager
def losses_of(rival: Rival, plan: Plan, supervision: Supervision) -> Iterator[Iterator[Predicted]]:
    """A rival's loss at each token of each window, from the cache if they are there."""
    assert plan.language
    what, ask = ["losses", _key(plan, plan.language)], partial(_losses, plan.language, supervision)
    is_truth = rival.model is plan.reference_model
    with kept_answers(what, plan, rival.model, rival.target, ask, supervision, is_truth=is_truth) as (read, _):
        yield read()


def _losses(language: Language, supervision: Supervision, decoding: Decoding) -> Iterator[Predicted]:
    assert language.texts
    for index, tokens in language.windows():
        supervision.progress(f"{decoding.session.target}: {index:,} of {len(language.texts.places):,} texts")
        try:
            yield Predicted(index, [np.array(decoding.score(tokens))])
        except RuntimeRaisedError as error:
            where = f"{language.texts.sample_name(index)}, with {len(tokens):,} tokens"
            error.message += f" That was on {where}. If the model takes fewer, give --context."
            raise


def _result(tally: Tally, plan: Plan, language: Language) -> MetricResult:
    assert language.texts
    result, flipped = tally.result(plan.spec.max_drop), tally.flipped()
    starts: dict[int, list[int]] = {}
    for index, tokens in language.windows() if flipped else ():
        if index in flipped:
            starts.setdefault(index, tokens[:_PREVIEW_TOKENS])
    for index, sample in flipped.items():
        text = printable(" ".join(language.vocabulary.decode(starts[index]).split()))
        result.flipped.append(sample.model_copy(update={"name": language.texts.sample_name(index), "text": text}))
    return result


def _key(plan: Plan, language: Language) -> str:
    spec, texts = plan.spec, language.texts
    assert texts
    files = [file and file.sha256 for file in (spec.dataset, spec.tokenizer)]
    drawn = [spec.limit, spec.seed] if len(texts.places) < texts.total else None
    return hashlib.sha256(json.dumps([files, drawn, language.window]).encode()).hexdigest()


def _use(plan: Plan, language: Language, tokens: int) -> DataSetUse:
    texts = language.texts
    assert texts
    unreadable = [reason for _, reason in sorted(texts.unreadable.items())]
    return DataSetUse(
        name=texts.name,
        key=_key(plan, language),
        samples=len(texts.places),
        total=texts.total,
        preprocessing=f"{tokens:,} tokens are predicted, each text by itself, in windows of up to {language.window:,}",
        batch_size=1,
        unreadable=unreadable[:_MOST_NAMED],
        unreadable_count=len(unreadable),
    )
