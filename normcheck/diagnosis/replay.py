"""The reproducer of a generation that no single call shows: the model, and the prompts as token ids."""

import hashlib
import json
import shlex
import shutil
from pathlib import Path, PurePosixPath

from normcheck.cache import cache_folder, trim_cache
from normcheck.cache.blobs import remove_entry
from normcheck.plan import Plan
from normcheck.plan.model import Model
from normcheck.schema.results import Diagnosis
from normcheck.schema.spec import FLAGS
from normcheck.schema.targets import Target

_MOST_COPIED_BYTES = 2**30
_KEPT_FLAGS = ("checks", "shape", "max_drop", "allow_software", "allow_fallback")


def write_replay(diagnosis: Diagnosis, plan: Plan, target: Target, parent: Path | None) -> None:
    """Write a folder in which the plan fails again, and name it in the diagnosis."""
    language, spec, target = plan.language, plan.spec, target.without("pool", "index")
    assert language
    files, own = _files(plan.model, ""), PurePosixPath(plan.model.filename).name
    words = ["normcheck", "run", f"./{own}", "--target", str(target), "--generate", str(language.steps)]
    words += ["--prompts", "prompts.jsonl", "--time", "0", "--no-diagnose"]
    if plan.original:
        files |= _files(plan.original, "original/")
        words += ["--reference-model", f"original/{PurePosixPath(plan.original.filename).name}"]
    limits = {name: [value] for name, value in spec.rule.limits_for(next(iter(plan.model.outputs))).items()}
    for key, typed in ({key: FLAGS[key].write(spec) for key in _KEPT_FLAGS} | limits).items():
        for value in typed if isinstance(typed, list) else filter(None, [typed]):
            words += [FLAGS[key].spelt, *([] if value is True else [str(value)])]
    words += [word for name in plan.model.custom_ops for word in ("--custom-op", f"{name}={name}.so")]
    if not parent:
        trim_cache()
    identity = hashlib.sha256(f"{spec.model_dump_json()} {target}".encode()).hexdigest()[:10]
    folder = (parent or cache_folder("reproducers")).absolute() / f"{target.runtime}-{target.device}-{identity}"
    remove_entry(folder)
    folder.mkdir(parents=True)
    lines = (json.dumps({"input_ids": prompt.tokens}) + "\n" for prompt in language.prompts)
    (folder / "prompts.jsonl").write_text("".join(lines))
    is_small = sum(path.stat().st_size for path in files.values()) <= _MOST_COPIED_BYTES
    for name, path in files.items() if is_small else ():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    lacking = "" if is_small else f"The model is too large to copy. First put these here: {', '.join(files)}.\n"
    diagnosis.command, diagnosis.reproducer = shlex.join(words), str(folder)
    readme = f"{diagnosis.message}\n\n{lacking}In this folder, run:\n\n    {diagnosis.command}\n"
    (folder / "README.txt").write_text(readme, encoding="utf-8")
    diagnosis.message += "" if is_small else " The reproducer lacks the model, which is too large to copy."


def _files(model: Model, prefix: str) -> dict[str, Path]:
    """A model's files by the names under which they are found again."""
    found: dict[str, Path] = {}
    for part in model.parts:
        name = PurePosixPath(PurePosixPath(part.filename).name)
        found |= {str(name): part.path} | part.external_data
        if part.config and part.format.config_suffix:
            found[str(name.with_suffix(part.format.config_suffix))] = part.config
    return {prefix + name: path for name, path in found.items()}
