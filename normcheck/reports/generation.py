"""What is said about a generation, as plain text."""

from normcheck.schema.results import GeneratedText, Generation, Job

# It stands in both texts where they part.
MARK = "[>>]"
_MOST_TEXTS = 3
_BEFORE, _AFTER = 240, 280


def generation_notes(job: Job) -> list[str]:
    """What was generated. All runs of a job have the same."""
    if not (one := next((run.generation for run in job.runs if run.generation), None)):
        return []
    prompts = f"{one.prompts:,} prompts, of which the first is timed" if one.prompts > 1 else "1 prompt"
    return [f"{one.steps:,} steps after {prompts} ({one.prompt_tokens:,} tokens)", f"cache: {one.cache}"]


def text_lines(generation: Generation, *, is_good: bool) -> list[str]:
    """The texts as both sides write them by themselves. A good run shows only one."""
    lines = []
    for one in generation.texts[: 1 if is_good else _MOST_TEXTS]:
        lines.append(f"prompt {one.number}: {_start_cut(one.prompt)!r}")
        if one.first_difference is None or one.reference_text is None:
            side = "both write" if one.reference_text is not None else "it writes"
            lines.append(f"  {side}: {_end_cut(one.text)!r}")
        else:
            lines += [f"  reference: {_marked(one, one.reference_text)!r}", f"  target:    {_marked(one, one.text)!r}"]
            lines.append(f"  {MARK} is their first difference, at step {one.first_difference}")
    return lines


def _marked(one: GeneratedText, text: str) -> str:
    return _start_cut(text[: one.shared]) + MARK + _end_cut(text[one.shared :])


def _start_cut(text: str) -> str:
    return text if len(text) <= _BEFORE else f"...{text[-_BEFORE:]}"


def _end_cut(text: str) -> str:
    return text if len(text) <= _AFTER else f"{text[:_AFTER]}..."
