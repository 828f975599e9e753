"""The parts that a request or the reconciler works with, and the way of a job into them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

from starlette.exceptions import HTTPException

from normcheck.errors import InputError, quoted
from normcheck.plan import Plan
from normcheck.schema.broker import IN_MEMORY
from normcheck.schema.fleet import WorkerOffer, can_serve, expectation_needs, needs
from normcheck.schema.options import DEFAULT_PROJECT
from normcheck.schema.results import Job
from normcheck.schema.service import Checkout
from normcheck.schema.spec import JobSpec
from normcheck.schema.targets import Target
from normcheck_api.access import limits, sight
from normcheck_api.access.authenticator import Authenticator, Caller
from normcheck_api.blobs import open_blob_store
from normcheck_api.blobs.folder import BlobStore, MissingBlobError
from normcheck_api.dispatch import Dispatcher
from normcheck_api.filing import file_job
from normcheck_api.settings import Settings
from normcheck_api.store import baselines, jobs, projects, queue, states, tokens
from normcheck_api.store.database import Database
from normcheck_api.store.workers import OfferCache

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    settings: Settings
    database: Database
    blobs: BlobStore
    dispatcher: Dispatcher
    authenticator: Authenticator
    quota: jobs.Quota
    offers: OfferCache

    @classmethod
    def open(cls, settings: Settings) -> "Service":
        settings.data_dir.mkdir(parents=True, exist_ok=True)
        dispatcher = Dispatcher(settings.broker_url or IN_MEMORY)
        database = Database(settings.database_url or settings.data_dir / "normcheck.db")
        database.migrate(then=states.fill)
        authenticator = Authenticator(database)
        authenticator.adopt(settings)
        blobs = open_blob_store(settings, database)
        quota = jobs.Quota(settings.max_queued_jobs)
        return cls(settings, database, blobs, dispatcher, authenticator, quota, OfferCache(database))

    def close(self) -> None:
        self.dispatcher.close()
        self.database.close()

    def submit(
        self, spec: JobSpec, idempotency_key: str | None, caller: Caller, checkout: Checkout | None = None
    ) -> Job:
        """Accept a job: check it, commit it, and only then wake the workers."""
        spec = _tidied(spec)
        filing = file_job(self.database, spec, checkout or Checkout(), caller)
        # The command that repeats a run names its project, and its baseline by an id that may be of the default one.
        if spec.baseline and self._is_left_behind(spec.baseline, caller):
            filing = replace(filing, former_sender=tokens.sender_of(self.database, spec.baseline))
        job = self._submit(spec, idempotency_key, caller, filing)
        if self._is_pull_request(job, filing):
            for earlier in jobs.superseded_by(self.database, job):
                queue.cancel(self.database, earlier, f"Cancelled for a newer commit of its branch, in job {job.id}.")
        return job

    def rerun(self, job: Job, caller: Caller, idempotency_key: str | None = None) -> Job:
        """Submit a job again, in its project and at its place among the commits."""
        assert job.project
        checkout, base = Checkout(repository=job.repository, dirty=job.dirty), job.spec.base and job.spec.base.job
        left = base and self._is_left_behind(base, caller)
        filing = jobs.Filing(job.project, checkout, former_sender=job.token_id if left else None, rerun_of=job.id)
        return self._submit(job.spec, idempotency_key, caller, filing)

    def _is_left_behind(self, job_id: str, caller: Caller) -> bool:
        """Tell whether a baseline is a job of the default project, as a new project's are at first."""
        return caller.sees(DEFAULT_PROJECT) and bool(projects.jobs_among(self.database, [job_id], [DEFAULT_PROJECT]))

    def _submit(self, spec: JobSpec, idempotency_key: str | None, caller: Caller, filing: jobs.Filing) -> Job:
        spec = limits.bound_options(spec, self.settings, caller)
        if idempotency_key and caller.token_id:
            # Two teams' CI systems may well count alike.
            idempotency_key = f"{caller.token_id}/{idempotency_key}"
        if idempotency_key and filing.project != DEFAULT_PROJECT:
            # Neither a project's name nor a header can hold a line break.
            idempotency_key = f"{filing.project}\n{idempotency_key}"
        try:
            self._require_own_files(spec, caller)
            resolved = baselines.resolve(self.database, spec, self.blobs.has, filing)
            return self._accept(resolved, idempotency_key, caller, filing)
        except (InputError, jobs.QueueFullError):
            # A job that was accepted stays so, though it would be refused now.
            if earlier := idempotency_key and jobs.find_by_key(self.database, idempotency_key, spec):
                return earlier
            raise

    def _require_own_files(self, spec: JobSpec, caller: Caller) -> None:
        """Refuse a file that the caller knows only by its hash. A baseline replaces whatever base was sent."""
        files = (spec.model_copy(update={"base": None}) if spec.baseline else spec).files()
        hidden = sight.hidden_blobs(self.database, caller, {file.sha256 for file in files})
        for file in files:
            if file.sha256 in hidden:
                raise MissingBlobError(file)

    def _is_pull_request(self, job: Job, filing: jobs.Filing) -> bool:
        """Tell whether a job is of a commit on a branch whose earlier commits no longer matter."""
        if not (job.branch and job.commit) or job.dirty or filing.checkout.pull_request is False:
            return False
        patterns = self.settings.lasting_branches.replace(",", " ").split()
        if job.branch == filing.checkout.default_branch or any(fnmatchcase(job.branch, one) for one in patterns):
            return False
        return job.branch not in projects.default_branches(self.database, [filing.project]).values()

    def _accept(self, spec: JobSpec, idempotency_key: str | None, caller: Caller, filing: jobs.Filing) -> Job:
        with self.blobs.lend(spec, weights=False) as locate:
            plan = limits.bounded_plan(spec, locate, self.settings)
        targets = [Target.parse(text) for text in spec.targets]
        reference = plan.choose_reference(lambda one: True)
        its_needs = partial(needs, spec, of_files=plan.needs_of_files)
        offers = self.offers.by_queue(its_needs(target, reference) for target in targets)
        online = list(offers.values())
        wanted = [its_needs(target, reference, online) for target in targets]
        if any(op.file for op in spec.custom_ops) and not any(worker.allows_uploaded_code for worker in online):
            installed = quoted(sorted({name for worker in online for name in worker.custom_ops}))
            raise InputError(
                "this job brings native code, and no online worker was started with --allow-uploaded-code. "
                f"Libraries that operators installed can be used by name, as --custom-op NAME: {installed}."
            )
        if not all(can_serve(online, each) for each in wanted):
            served = [target for target in targets if can_serve(online, its_needs(target, None, online))]
            reference = plan.choose_reference(
                lambda one: all(can_serve(online, its_needs(target, one, online)) for target in served)
            )
            wanted = [its_needs(target, reference, online) for target in targets]
        timeout = self.settings.default_queue_timeout if spec.queue_timeout is None else spec.queue_timeout
        admit = partial(self.quota.admit, caller.token_id)
        shared = _expectation_needs(plan, reference)
        job = jobs.create(
            self.database,
            spec,
            reference,
            online,
            timeout,
            idempotency_key,
            caller.token_id,
            admit,
            plan.needs_of_files,
            shared,
            filing,
        )
        job.token_name = caller.name if caller.token_id else None
        logger.info("accepted %s", spec.model_name, extra={"job_id": job.id})
        self.wake([*wanted, *filter(None, [shared])], offers)
        return job

    def wake(self, wanted: Sequence[frozenset[str]], offers: Mapping[str, WorkerOffer]) -> None:
        """Wake a worker for each of these needs, in each queue that can serve it."""
        self.dispatcher.wake(name for each in wanted for name, offer in offers.items() if can_serve([offer], each))

    def cancel(self, job: Job, caller: Caller) -> None:
        if not caller.may_cancel(job.token_id):
            sender = "another token sent this job" if job.token_id else "this job was sent before there were tokens"
            raise HTTPException(403, f"{sender}. Only its sender or an admin can cancel it.")
        queue.cancel(self.database, job.id)


def _tidied(spec: JobSpec) -> JobSpec:
    """Drop the spaces around what a job is filed and found by. Nobody sees them, and `main ` would be a new branch."""
    texts = {key: (getattr(spec, key) or "").strip() or None for key in ("name", "branch", "commit", "baseline")}
    labels = {key.strip() or key: value.strip() for key, value in spec.labels.items()}
    return spec.model_copy(update=texts | {"labels": labels})


def _expectation_needs(plan: Plan, reference: Target | None) -> frozenset[str] | None:
    """List what making the job's expectation asks of a worker. None if its runs have nothing to share."""
    if plan.model.info.opaque:  # only a run's device can tell what its inputs are
        return None
    # Stored outputs need no reference, but their floors are measured on the format's usual one.
    if reference is None and plan.model.format.name == "onnx" and set(plan.spec.checks) - {"signature"}:
        reference = Target.parse(plan.model.format.references[0])
    return expectation_needs(plan.spec, reference, plan.needs_of_files) if reference else None
