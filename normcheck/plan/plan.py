"""The plan: a job's models and samples, read and checked."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from normcheck.datasets.base import DataSet
from normcheck.errors import InputError, suggest
from normcheck.formats import pt2
from normcheck.plan.data import checked_sets
from normcheck.plan.guidance import guided, in_its_terms
from normcheck.plan.model import Model, stage
from normcheck.plan.pairs import Pairing
from normcheck.plan.samples import InputSets, Sample, Samples
from normcheck.schema.fleet import file_needs
from normcheck.schema.options import Options
from normcheck.schema.results import Outcome
from normcheck.schema.spec import JobSpec, Locate
from normcheck.schema.targets import Target
from normcheck.signature import Signature, Tensors
from normcheck.tensors.drawing import Drawer, drawer_for, with_zeros
from normcheck.tensors.given import given_inputs, stored_outputs

if TYPE_CHECKING:
    from normcheck.plan.language import Language


class Obstacle(NamedTuple):
    """Why a plan has no inputs that are worth a run."""

    outcome: Outcome
    message: str
    log: str = ""


@dataclass(frozen=True)
class Plan:
    """What is to be run and compared. Where only a runtime can read the signature, it has no samples until then."""

    spec: JobSpec
    locate: Locate
    model: Model
    # The last model of `--reference-model`, which is the truth. Its outputs pair with those of `model` in order.
    original: Model | None = None
    # The others, nearest first. Only a diagnosis runs them, so they are never staged here, and have no outputs chosen.
    between: tuple[Model, ...] = ()
    pairing: Pairing = field(default_factory=Pairing)
    # The target that gives expected outputs. Whoever knows which ones are at hand sets it: see `choose_reference`.
    reference: Target | None = None
    samples: Samples = ()
    # What completes each of the job's own samples, and can draw others like it.
    drawers: Sequence[Drawer] = ()
    # Found when the reference is asked about the samples: what they leave unchecked, or why none will do.
    doubts: Sequence[str] = ()
    obstacle: Obstacle | None = None
    # Of the first sample's inputs.
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The number of sets of stored outputs, and whether each has every output.
    stored_sets: int = 0
    all_stored: bool = False
    # The number of elements that were read from the job's tensor files.
    elements_read: int = 0
    warnings: list[str] = field(default_factory=list)
    # The other side of a paired comparison. It only measures.
    base: "Plan | None" = None
    # How the base takes the job's inputs, if it can.
    base_inputs: Pairing | None = None
    # The candidate at the base's shapes, if the base cannot take the job's. It only measures too.
    at_base_shapes: "Plan | None" = None
    sweep: list["Plan"] = field(default_factory=list)
    # Whether it is itself a point of a sweep, which takes none of the user's tensors.
    in_sweep: bool = False
    # Whether some of the job's tensors are still as `torch.save` pickled them. It has only its models until a child has
    # read those.
    pickled_tensors: bool = False
    # With one, `samples` are a few of its own, which check the device. A metric judges the model against its original.
    dataset: DataSet | None = None
    # With one, the models are wired, and there are no `samples`.
    language: "Language | None" = None

    @property
    def reference_model(self) -> Model:
        """The model that a reference runs."""
        return self.original or self.model

    @property
    def needs_of_files(self) -> frozenset[str]:
        """What a worker must have for the job's files, whatever they are called."""
        models = (self.model, self.original, *self.between, self.base.model if self.base else None)
        return file_needs({model.format.name for model in models if model}, pickled_tensors=self.pickled_tensors)

    @property
    def reference_names(self) -> dict[str, str]:
        """That model's name for each compared output."""
        return dict(zip(self.model.outputs, self.reference_model.outputs, strict=True))

    def to_reference(self, inputs: Tensors) -> Tensors:
        """A sample's inputs as that model takes them: by its names, and in its order, layouts and types."""
        model, converted = self.reference_model, self.pairing.to_other(inputs)
        # An input that the conversion dropped is generated to suit the others. A live module has its own values.
        if self.pairing.dropped and model.format is pt2.FORMAT:
            drawer = Drawer(model.info, Options(seed=self.spec.seed), converted)
            converted = drawer.draw(drawer.first) | converted
        return {name: converted[name] for name in model.info.input_names if name in converted}

    def from_reference(self, outputs: Tensors) -> Tensors:
        """Those of that model's outputs that are compared, by the names and in the layouts of the job's model."""
        named = {ours: outputs[theirs] for ours, theirs in self.reference_names.items() if theirs in outputs}
        return self.pairing.from_other(named)

    @property
    def unordered(self) -> dict[str, int | None]:
        """The outputs that depend on an order which ONNX leaves open, each with its axis if it has one."""
        ours, theirs = self.model.info.unordered, self.reference_model.info.unordered
        found = {name: theirs[other] for name, other in self.reference_names.items() if other in theirs}
        return found | {name: ours[name] for name in self.model.outputs if name in ours}

    @property
    def random(self) -> frozenset[str]:
        """The tensors that depend on noise which is not the same on both sides."""
        theirs = self.reference_model
        is_same = self.model.fixed_noise and (theirs.fixed_noise or not theirs.info.random_operators)
        if is_same:
            return frozenset()
        # A conversion whose graph is not read is taken to draw what its original draws.
        inherited = (name for name, other in self.reference_names.items() if other in theirs.info.random)
        # Noise that a PyTorch original lacks is no excuse, but a fault.
        is_own = self.model.info.sketch and not theirs.format.is_pytorch
        return self.model.info.random if is_own else frozenset(inherited)

    @property
    def needs_reference(self) -> bool:
        if self.language:
            return bool(self.language.texts) or "first_run" in self.spec.checks
        if self.dataset:
            return bool(self.spec.reference or self.original or self.model.format.references)
        if not set(self.spec.checks) - {"signature"}:
            return False
        if self.model.info.opaque or self.pickled_tensors:
            return bool(self.spec.reference or self.original) or not self.spec.expected
        changed_input_open = self.stored_sets == 1 and "changed_input" in self.spec.checks
        return not self.all_stored or (bool(self.spec.reference or self.original) and changed_input_open)

    def choose_reference(self, available: Callable[[Target], bool]) -> Target | None:
        """The user's reference, or the first of the format's that is available. None if the job needs none."""
        if not self.needs_reference:
            return None
        if self.spec.reference:
            return Target.parse(self.spec.reference)
        candidates = [Target.parse(text) for text in self.reference_model.format.references]
        if not candidates:
            raise InputError(
                f"no other runtime reads {self.model.format.title} models, so there is no reference. "
                "Give --inputs and --expected, or only measure with --checks none."
            )
        return next(filter(available, candidates), candidates[0])

    def other_references(self, target: Target | None, available: Callable[[Target], bool]) -> list[Target]:
        """The format's usual references that are available and have other kernels than the target."""
        usual = map(Target.parse, self.reference_model.format.references)
        return [one for one in usual if not (target and target.kernels == one.kernels) and available(one)]

    def first_sample(self) -> Sample:
        return next(iter(self.samples))

    def with_signature(self, signature: Signature, traced: Sequence[str] = ()) -> "Plan":
        """The plan with its outputs chosen, and with the job's tensors read and checked against this signature.

        `traced` are the inputs that its export began with. Tensors for those that it dropped are passed over.
        """
        spec, info = self.spec, replace(self.model.info, signature=signature, opaque=False)
        model = replace(self.model, info=info).returning(spec.outputs)
        for name in spec.rule.outputs:
            if name not in model.outputs:
                raise InputError(f"a limit is set for {name!r}, which is not compared: {suggest(name, model.outputs)}")
        if self.dataset:
            given, files = checked_sets(self.dataset, spec, self.locate, model)
        else:
            given, files = given_inputs(spec, model.format, info, self.locate, traced)
        sets = [with_zeros(info, spec, tensors) for tensors in given] if spec.zero_missing else given
        drawers = [drawer_for(info, spec, tensors) for tensors in sets or [{}]]
        shapes = drawers[0].shapes(drawers[0].first)
        stored, unshaped = stored_outputs(spec, model.format, info, model.outputs, self.locate)
        if stored and len(stored) != max(len(given), 1):
            raise InputError(
                f"there are {len(given)} sets of inputs and {len(stored)} of expected outputs. Give one for each."
            )
        warnings = []
        if stored and shapes and not given:
            warnings = [f"--expected came without --inputs, so the inputs were generated from seed {spec.seed}."]
        return replace(
            self,
            model=model,
            samples=InputSets(drawers, stored, unshaped, files),
            drawers=drawers,
            shapes=shapes,
            stored_sets=len(stored),
            all_stored=bool(stored) and all(model.outputs.keys() <= tensors.keys() for tensors in stored),
            elements_read=sum(array.size for tensors in (*given, *stored) for array in tensors.values()),
            warnings=warnings,
        )

    def guided_by(self, original: Model, pairing: Pairing) -> "Plan":
        """The plan with generated inputs that are made for an original, whose inputs pair with its own like this."""
        if not isinstance(self.samples, InputSets):
            return self
        own = self.drawers[0]
        settled = {name: array.shape for name, array in own.given.items()} | self.spec.shapes
        info = guided(self.model.info, original, pairing, settled)
        spec = self.spec.model_copy(update={"shapes": in_its_terms(self.spec.shapes, self.model.info, info, "--shape")})
        drawers = [drawer_for(info, spec, drawer.given) for drawer in self.drawers]
        shapes = drawers[0].shapes(drawers[0].first)
        return replace(self, samples=replace(self.samples, drawers=drawers), drawers=drawers, shapes=shapes)

    def with_samples(self, samples: Sequence[Sample], doubts: Sequence[str]) -> "Plan":
        shapes = {name: array.shape for name, array in samples[0].inputs.items()}
        return replace(self, samples=samples, shapes=shapes, doubts=doubts).with_base_fed(samples[0])

    def with_base_fed(self, sample: Sample) -> "Plan":
        """The plan with its base timed on that sample, if the base can take it."""
        if not (self.base and self.base_inputs):
            return self
        inputs = self.base.model.in_file_order(self.base_inputs.to_other(sample.inputs))
        return replace(self, base=replace(self.base, samples=[Sample(sample.label, inputs)]))

    @contextmanager
    def staged(self) -> Iterator["Plan"]:
        """The plan with its models staged and its inputs generated, so that each step need not do that anew."""
        with stage(self.model) as model, stage(self.original) if self.original else nullcontext() as original:
            yield replace(
                self,
                model=model,
                original=original,
                samples=list(self.samples) if isinstance(self.samples, InputSets) else self.samples,
                at_base_shapes=self.at_base_shapes and replace(self.at_base_shapes, model=model),
                sweep=[replace(point, model=model, original=original) for point in self.sweep],
            )
