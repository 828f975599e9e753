"""A page's filters: what was typed, what exists, and what the one means among the other."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated

from fastapi import Query, Request

from normcheck.errors import InputError, quoted
from normcheck.schema.codecs import split_label
from normcheck_api.dashboard.switch import TheProject
from normcheck_api.routes import TheService
from normcheck_api.store import choices, jobs, overview
from normcheck_api.store.choices import Commit
from normcheck_api.store.commits import NO_BRANCH
from normcheck_api.store.database import Database

# Finds each NAME=VALUE of a field that holds several: `a=1,3 b=two words, c=` has three. A new one begins where a
# space or a comma is followed by a name and `=`. Browsers use it too, so it keeps to what JavaScript knows.
NAMED_VALUE = r"[^\s,].*?=.*?(?=[\s,]+[^\s,=]+\s*=|[\s,]*$)|[^\s,].*"
_MOST_OFFERED, _MOST_LABELS = 300, 20


@dataclass(frozen=True, eq=False)
class Form:
    """The filters of one page. As a dependency it refuses nothing, so that the page of a refusal can show them."""

    section: str
    # What the address calls the model's field.
    model_key: str = "name"
    # Whether it shows one branch, and so takes the default one where none is typed.
    has_one_branch: bool = True
    takes_labels: bool = True
    # By each menu's key: its label, and its options as values with their words.
    menus: Mapping[str, tuple[str, Mapping[str, str]]] = field(default_factory=dict)
    # Other keys of the address that the form keeps, with their labels.
    others: Mapping[str, str] = field(default_factory=dict)

    def __call__(
        self,
        request: Request,
        service: TheService,
        project: TheProject,
        label: Annotated[list[str], Query(default_factory=list)],
    ) -> "Filters":
        keys = (self.model_key, "branch", "commit", *self.menus, *self.others)
        typed = {key: request.query_params.get(key, "").strip() for key in keys}
        labels = [text.strip() for text in label if text.strip() and self.takes_labels]
        request.state.filters = filters = Filters(self, service.database, project, typed, labels)
        return filters


@dataclass(frozen=True)
class Filters:
    form: Form
    database: Database
    project: str
    typed: dict[str, str]
    typed_labels: list[str]

    @property
    def query(self) -> dict[str, object]:
        """What a link needs to keep them all."""
        return {**self.typed, "label": self.typed_labels}

    @property
    def are_set(self) -> bool:
        return any(self.query.values())

    @property
    def model(self) -> str:
        return self.typed[self.form.model_key]

    @cached_property
    def default_branch(self) -> str:
        return overview.default_branch(self.database, self.project)

    @cached_property
    def recent(self) -> choices.Recent:
        return choices.recent(self.database, self.project)

    @cached_property
    def offered_models(self) -> list[str]:
        return choices.models(self.database, self.project, _MOST_OFFERED)

    @cached_property
    def offered_branches(self) -> list[str]:
        return list(
            dict.fromkeys([*self.recent.branches, *choices.branches(self.database, self.project, _MOST_OFFERED)])
        )

    def chosen(self, key: str) -> str:
        """Give a menu's value."""
        label, options = self.form.menus[key]
        if (value := self.typed[key].lower()) and value not in options:
            raise InputError(f"{label} takes {quoted(filter(None, options))}, and not {self.typed[key]!r}.")
        return value

    def models(self) -> list[str]:
        return containing(self.model, choices.models(self.database, self.project))

    @cached_property
    def branches(self) -> list[str]:
        """List the branches that the typed one may mean."""
        typed = self.typed["branch"]
        if typed in (NO_BRANCH, self.default_branch, *self.recent.branches):
            return [typed]
        return meant(typed, choices.branches(self.database, self.project)) or meant(typed, [NO_BRANCH])

    @cached_property
    def commits(self) -> list[Commit]:
        """List the commits that the typed one may mean, on every branch."""
        return choices.commits_like(self.database, self.project, self.typed["commit"])

    def one_branch(self) -> tuple[str, Commit | None]:
        """Give the branch to show, and the commit on it if one is typed. With only a commit, it is a branch of that."""
        typed = self.typed["branch"]
        branch = typed and (_only("branch", typed, self.branches) or typed)
        if not self.typed["commit"]:
            return branch or self.default_branch, None
        found = self.commits
        if not branch:
            is_elsewhere = found and all(commit.branch != self.default_branch for commit in found)
            branch = found[-1].branch if is_elsewhere else self.default_branch
        return branch, self._one_commit(found, branch)

    def _one_commit(self, found: Sequence[Commit], branch: str) -> Commit:
        typed = self.typed["commit"]
        # Jobs with uncommitted changes have a place each, and the last stands for all.
        own = {commit.name: commit for commit in reversed(found) if commit.branch == branch}
        if not own:
            elsewhere = f" It ran on {quoted(dict.fromkeys(commit.branch for commit in found))}." if found else ""
            raise InputError(f"no commit of the branch {branch!r} has {typed!r} in its name.{elsewhere}")
        # A commit may have been sent both whole and abbreviated.
        by_place = {own[name].place: name for name in meant(typed, own) or own}
        return own[_only("commit", typed, list(by_place.values())) or typed]

    @cached_property
    def labels(self) -> list[tuple[str, str]]:
        """Give the labels that a job must all have. A field may hold several, unless one label is written so."""
        texts = [
            text
            for typed in self.typed_labels
            for text in ([typed] if typed in self.recent.labels else re.findall(NAMED_VALUE, typed))
        ]
        if len(texts) > _MOST_LABELS:
            raise InputError(f"a filter takes up to {_MOST_LABELS} labels.")
        return [split_label(self._label(re.sub(r"\s*=\s*", "=", text, count=1))) for text in texts]

    def _label(self, text: str) -> str:
        known = {*choices.labels_like(self.database, self.project, text), *self.recent.labels}
        return _only("label", text, meant(text, sorted(known))) or text

    def of_jobs(self) -> jobs.JobFilter:
        """Give the filter for a list of jobs, which can hold several branches and commits."""
        return jobs.JobFilter(
            projects=[self.project],
            names=self.models() if self.model else None,
            branches=self.branches if self.typed["branch"] else None,
            commits=[commit.name for commit in self.commits] if self.typed["commit"] else None,
            labels=self.labels,
        )


def containing(part: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if part.casefold() in name.casefold()]


def meant(typed: str, names: Iterable[str]) -> list[str]:
    """List the names that a text may mean. The name itself hides those that only contain it."""
    found = containing(typed, names)
    alike = [name for name in found if name.strip().casefold() == typed.casefold()]
    return [typed] if typed in found else alike or found


def _only(noun: str, typed: str, found: Sequence[str]) -> str | None:
    if len(found) > 1:
        raise InputError(f"the {noun} {typed!r} could be {quoted(found)}. Choose one.")
    return next(iter(found), None)
