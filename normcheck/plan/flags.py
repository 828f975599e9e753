"""A job as people type it: on the command line, in a job file or in the API's form."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from normcheck.errors import InputError, explain
from normcheck.plan.request import JobRequest, make_request
from normcheck.schema.flags import Flag, nested
from normcheck.schema.options import Options
from normcheck.schema.spec import FILE_FLAGS, TYPED_FLAGS

# Gives the targets for a job that names none. The job that it gets has a placeholder for them.
ChooseTargets: TypeAlias = Callable[[JobRequest], list[str]]


class _JobFlags(BaseModel):
    """What can be made of the typed values. `JobFlags` adds a field for each flag in the table of options."""

    model_config = ConfigDict(extra="forbid")

    target: list[str] = []

    def value(self, key: str) -> Any:
        """Give what was typed for a flag, as its codec reads it."""
        flag, typed = TYPED_FLAGS[key], getattr(self, key)
        return None if typed is None else flag.codec.read(flag.spelt, typed)

    def targets(self) -> list[str]:
        if not self.target:
            raise InputError("no target is given. Add --target openvino:cpu, or one that `normcheck devices` lists.")
        return self.target

    def options(self) -> Options:
        given = [(TYPED_FLAGS[key], typed) for key, typed in self if not (typed in (None, []) or typed is False)]
        values = (pair for flag, typed in given if flag.place[0] in Options.model_fields for pair in flag.read(typed))
        try:
            return Options.model_validate(nested(values))
        except ValidationError as error:
            raise InputError(explain(error.errors())) from None

    def request(self, folder: Path = Path(), choose_targets: ChooseTargets | None = None) -> JobRequest:
        """Find the files and make the job. Relative paths start at `folder`."""
        if choose_targets and not self.target:
            job = self.model_copy(update={"target": ["onnx:cpu"]}).request(folder)
            return replace(job, spec=job.spec.model_copy(update={"targets": choose_targets(job)}))
        files = {key: typed for key, typed in self if key in FILE_FLAGS}
        if not (model := files.pop("model")):
            raise InputError("no model is given. Name its file, or a job file with -f.")
        libraries = [text.partition("=") for text in files.pop("custom_op")]
        return make_request(
            model,
            self.targets(),
            self.options(),
            custom_ops={name: file or None for name, _, file in libraries},
            base_target=self.value("base_target"),
            sha256=self.value("sha256"),
            folder=folder,
            **files,
        )


def _field(flag: Flag) -> Any:
    kind, untyped = (flag.typed, flag.typed()) if flag.many or flag.typed is bool else (flag.typed | None, None)
    return kind, Field(
        untyped, description=flag.full_help, json_schema_extra={"x-form": flag.metavar, "x-group": flag.group}
    )


JobFlags = create_model("JobFlags", __base__=_JobFlags, **{key: _field(flag) for key, flag in TYPED_FLAGS.items()})
