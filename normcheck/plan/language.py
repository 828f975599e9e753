"""The plan of a job on a language model: each model's wiring, the prompts, and the texts for perplexity."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from normcheck.datasets import PLAIN_TEXT, open_table
from normcheck.datasets.texts import Texts
from normcheck.errors import InputError, quoted
from normcheck.plan.decoder_graph import DecoderGraph
from normcheck.plan.model import Model
from normcheck.plan.prompts import Prompt, Vocabulary, invent_prompts, read_prompts, texts_in
from normcheck.plan.wiring import as_first_part, check_shapes, wire
from normcheck.schema.options import PERPLEXITY, USUAL_WINDOW
from normcheck.schema.spec import FLAGS, JobSpec, Locate

# With a data set and no --generate, the device is checked on the starts of a few texts, for a few steps.
_CHECKED_TEXTS, _CHECKED_TOKENS, _CHECKED_STEPS = 2, 16, 8
_FOR_TENSORS = ("inputs", "expected", "output", "sweep", "range", "layout", "batch", "classes", "preprocessor")


@dataclass(frozen=True)
class Language:
    prompts: list[Prompt]
    steps: int
    vocabulary: Vocabulary
    # Perplexity takes a longer text in parts of this many tokens.
    window: int
    texts: Texts | None = None

    def windows(self) -> Iterator[tuple[int, list[int]]]:
        """Each text's tokens with its index, cut to what the models take. No window sees the one before it."""
        assert self.texts
        for index, text in self.texts:
            tokens = self.vocabulary.encode(text, self.texts.sample_name(index))
            for start in range(0, len(tokens) - 1, self.window):
                yield index, tokens[start : start + self.window]

    def continuation(self, prompt: list[int], tokens: list[int]) -> str:
        """The text that tokens add to a prompt. By themselves they could lose a space at their start."""
        before, whole = self.vocabulary.decode(prompt), self.vocabulary.decode(prompt + tokens)
        return whole[shared_length(before, whole) :]


def shared_length(*texts: str) -> int:
    """The number of characters with which all these texts begin."""
    return sum(1 for _ in takewhile(lambda signs: len(set(signs)) == 1, zip(*texts, strict=False)))


def is_for_language(spec: JobSpec, model: Model) -> bool:
    """Whether a job asks for a language model, or has a data set and no metric for one that has a cache."""
    if spec.decodes or not spec.dataset or spec.metrics:
        return spec.decodes
    with suppress(InputError):
        return wire(model.info, spec.shapes).has_cache
    return False


def wired(model: Model, spec: JobSpec, *, is_own: bool = False) -> Model:
    """The model with its wiring, and with the outputs that go with that. Only the job's own must have its shapes."""
    files = [model, *filter(None, [model.partner])]
    if any(one.info.opaque for one in files):
        raise InputError(f"{model.filename} does not state its signature, so its cache cannot be wired.")
    if is_own:
        check_shapes(spec.shapes, [one.info for one in files])
    wirings = []
    try:
        for one in files:
            name = one.filename
            wirings.append(wire(one.info, spec.shapes))
        if model.partner:
            if wirings[0].has_cache == wirings[1].has_cache:
                raise InputError("of two files, one must take a cache and the other none.")
            first = int(wirings[0].has_cache)
            name = files[first].filename
            wirings[first] = as_first_part(wirings[first], files[first].info, wirings[1 - first])
    except InputError as error:
        raise InputError(f"{name} cannot generate: {error}") from None
    own, *others = (replace(one.returning(its.outputs), wiring=its) for one, its in zip(files, wirings, strict=True))
    return replace(own, partner=others[0]) if others else own


def open_texts(spec: JobSpec, locate: Locate, *, own_files: bool) -> Texts | None:
    if not (file := spec.dataset):
        return None
    if others := [name for name in spec.metrics if name.lower() not in PERPLEXITY]:
        raise InputError(f"a language model's metric is perplexity. Measure {quoted(others)} in a job of its own.")
    is_plain = file.suffix in PLAIN_TEXT
    source = list(texts_in(file.filename, locate(file))) if is_plain else open_table(spec, locate, own_files=own_files)
    return Texts.of(file.filename, source, spec.limit, spec.seed)


def plan_language(spec: JobSpec, locate: Locate, models: Sequence[Model], texts: Texts | None) -> Language:
    """What a job's wired models are given."""
    for key in _FOR_TENSORS:
        if FLAGS[key].write(spec) is not None:
            raise InputError(
                f"{FLAGS[key].spelt} is not for a language model, which makes its own inputs. Leave it out."
            )
    for name in spec.rule.outputs:
        if name != (logits := next(iter(models[0].outputs))):
            raise InputError(f"a limit is set for {name!r}, and only {logits!r} is compared.")
    limits = [_limits(part) for model in models for part in model.parts]
    sizes, contexts = ([one for one in column if one] for column in zip(*limits, strict=True))
    vocabulary = Vocabulary(spec.tokenizer, locate, min(sizes, default=None))
    context = min([*contexts, *filter(None, [spec.context])], default=None)
    window = min(context or USUAL_WINDOW, spec.context or USUAL_WINDOW)
    steps = spec.generate or min(_CHECKED_STEPS, max((context or 2**31) // 2, 1))
    room = context and context - steps + 1
    if room is not None and room < 1:
        raise InputError(f"the model takes {context:,} tokens, so --generate {steps} leaves no room for a prompt.")
    language = Language(read_prompts(spec, locate, vocabulary), steps, vocabulary, window, texts)
    for prompt in language.prompts:
        if room and context and len(prompt.tokens) > room:
            raise InputError(
                f"{prompt.name} has {len(prompt.tokens):,} tokens, and the model takes {context:,} in all. "
                + (f"Lower --generate to {most}." if (most := context - len(prompt.tokens) + 1) > 0 else "Shorten it.")
            )
    windows = islice(language.windows(), _CHECKED_TEXTS) if texts else ()
    starts = [tokens[:_CHECKED_TOKENS][:room] for _, tokens in windows]
    if texts and not starts:
        raise InputError(f"{texts.name} has no text of two tokens or more, so there is nothing to predict.")
    prompts = language.prompts or [Prompt(f"prompt {at}", tokens) for at, tokens in enumerate(starts, 1)]
    return replace(language, prompts=prompts or invent_prompts(vocabulary, spec.seed, room))


def _limits(part: Model) -> tuple[int | None, int | None]:
    """The number of token ids that one file has, and the most tokens that it takes."""
    wiring, graph = part.wiring, DecoderGraph(part.info.sketch)
    assert wiring
    tokens = next(port.name for port in wiring.ports if port.role == "tokens")
    rows, logits = graph.vocabulary(tokens), (part.outputs[wiring.logits].shape or (None,))[-1]
    if rows and isinstance(logits, int) and 2 * logits < rows:
        raise InputError(
            f"{part.filename} cannot generate: it takes {rows:,} token ids, and {wiring.logits!r} scores {logits:,}."
        )
    width, length = wiring.tokens_per_call, wiring.mask_length or wiring.slots
    if wiring.starts_only:
        fixed = None
    elif wiring.has_cache:
        fixed = length and length - (width or 1) + 1
    else:
        symbol = next((one.shape or (None,))[-1] for one in part.info.signature.inputs if one.name == tokens)
        fixed = width or part.info.size_ranges.get(str(symbol), (0, None))[1]
    # Padding takes positions too.
    positions = (found := graph.context(tokens)) and found - (width - 1 if width and wiring.has_cache else 0)
    return rows or (logits if isinstance(logits, int) else None), min(filter(None, (fixed, positions)), default=None)
