"""One problem and every run that the checks make of it."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from gradharness.backends.inspection import Draws, Stop
from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.core.device_arrays import host_elements
from gradharness.core.dtypes import epsilon, is_inexact, widest
from gradharness.core.errors import Unsupported
from gradharness.core.findings import finding
from gradharness.core.leaves import Leaf
from gradharness.core.names import CheckName, Phase
from gradharness.core.results import Finding
from gradharness.core.threads import each
from gradharness.core.trees import modules_built
from gradharness.hooking.recorder import Recorder
from gradharness.hooking.widening import widening
from gradharness.hooking.write_detection import Write
from gradharness.oracle.comparison import identical, relative_distance, same_shapes, within
from gradharness.oracle.rounding import Values
from gradharness.oracle.thresholds import (
    CASTS_MOVE_RTOL,
    FLOAT64,
    SAME_FUNCTION_RTOL,
    gross_rtol,
    rounding_rtol,
)
from gradharness.run import cotangents as kinds
from gradharness.run.cotangents import CotangentKind
from gradharness.run.derivatives import tangents_of
from gradharness.run.layouts import LayoutChange, layout_changes
from gradharness.run.loop import Loop, training_loop
from gradharness.run.observe import (
    CotangentMaker,
    Fetched,
    Observation,
    RunFailed,
    call_on_arrays,
    evaluate,
    observe,
    values,
    with_fixed_leaves,
)
from gradharness.run.own_faults import blame_hooks, require_working
from gradharness.run.problem import Function, Problem
from gradharness.run.transformed import Watched, watch

T = TypeVar("T")

_ALONE_IN_A_MODEL = 4  # leaves
_OTHER_SEEDS = 4
_FEW_ELEMENTS, _FEW_LEAVES = 2000, 12


class Trial:
    """A problem, its first run, and the means to run it again.

    A check runs f only through these methods. Runs that several checks need are made once.
    """

    def __init__(
        self,
        problem: Problem,
        cotangents: CotangentMaker | None = None,
        *,
        guarded: bool = True,
        known: Mapping[Hashable, object] | None = None,
    ) -> None:
        """Make the first run. If it raises, a guarded trial keeps the failure as its `outcome`."""
        self.problem, self.policy, self.backend = problem, problem.policy, problem.subject.backend
        self.recorder = Recorder(waits=[] if "sync" in self.policy.checks else None)
        self._cotangents = cotangents or kinds.random(self.policy.seed)
        if self.policy.added_loss:
            self._cotangents = kinds.with_last_at_one(self._cotangents)
        self._cache = dict(known or {})
        self.modules: Collection[object] = ()  # those that the guarded run built
        self.outcome = self._guarded_run() if guarded else self.run(writes=True)

    def _guarded_run(self) -> Observation | RunFailed:
        subject, leaves, seed = self.problem.subject, self.problem.leaves, self.policy.seed
        f = subject.staged if self.policy.prefer_staged else subject

        def run(recorder: Recorder | None) -> Observation:
            passes = int(not self.policy.forward_only)
            return observe(
                subject,
                leaves,
                self._cotangents,
                seed,
                recorder=recorder,
                run_as=f,
                backward_passes=passes,
            )

        require_working(self.backend)
        try:
            with modules_built() as self.modules:
                return run(self.recorder)
        except RunFailed as failure:
            if not self.recorder.rule_reports:  # Else a rule's bad result is the likely cause.
                blame_hooks(failure, self.backend, run)
            return failure

    def at(self, leaves: Sequence[Leaf], number: int = 0) -> Self:
        """Return an unguarded trial at other inputs. `number` picks its random cotangent."""
        problem, known = replace(self.problem, leaves=leaves), dict[Hashable, object]()
        if any(leaf.is_widened for leaf in leaves):  # It cannot tell by itself what a cast is for.
            known = {("widens", f): self._widens(f) for f in (problem.subject, problem.reference)}
        cotangents = kinds.random(self.policy.seed + number)
        return type(self)(problem, cotangents, guarded=False, known=known)

    @cached_property
    def widened(self) -> Self:
        return self.at(self.float64_leaves)

    def finding(self, check: CheckName, phase: Phase, message: str, **details: Any) -> Finding:
        """Return a finding against the function as a whole."""
        return finding(check, phase, message, self.problem.subject.site, **details)

    # The first run

    @property
    def observation(self) -> Observation:
        """The first run. If that failed, this raises its failure, which skips the check."""
        if isinstance(self.outcome, RunFailed):
            raise self.outcome
        return self.outcome

    def require_finished(self) -> None:
        """Skip the calling check if the first run raised."""
        _ = self.observation

    @cached_property
    def outputs(self) -> Values:
        return values(self.observation.outputs)

    @cached_property
    def inexact_outputs(self) -> Sequence[Fetched]:
        return [output for output in self.observation.outputs if is_inexact(output.info.dtype)]

    @cached_property
    def differentiated(self) -> Sequence[Leaf]:
        """The leaves that have a gradient and at least one element."""
        return [leaf for leaf in self.problem.leaves if leaf.grad and leaf.value.size]

    @property
    def is_model(self) -> bool:
        """Whether there are too many leaves to measure each one apart."""
        return len(self.differentiated) > _FEW_LEAVES

    @property
    def has_elements(self) -> bool:
        """Whether there is any element to differentiate, and any to differentiate it by."""
        return bool(self.differentiated) and any(y.value.size for y in self.inexact_outputs)

    @cached_property
    def epsilon(self) -> float:
        """That of the coarsest dtype that goes into f or comes out, or else that f casts to."""
        dtypes = [output.info.dtype for output in self.observation.outputs]
        epsilon = coarsest_epsilon(dtypes + [leaf.dtype for leaf in self.problem.leaves])
        return self.cast_epsilon if epsilon == FLOAT64 else epsilon

    @cached_property
    def cast_epsilon(self) -> float:
        """That of the coarsest dtype that f casts to inside, and its reference runs do not."""
        subject = self.problem.subject
        return coarsest_epsilon(self.narrow_dtypes(subject) if self._widens(subject) else ())

    @cached_property
    def is_float64(self) -> bool:
        """Whether every inexact input has 64 bits, and f keeps them."""
        return in_float64(self.problem.leaves) and not self._widens(self.problem.subject)

    def gradients_fit(self, run: Observation) -> bool:
        """Return whether each gradient of a run has its input's shape."""
        inputs = {leaf.path: leaf.value for leaf in self.problem.leaves if leaf.grad}
        return same_shapes(values(run.gradients), inputs)

    def may_write(self, write: Write) -> bool:
        name = write.path if write.role == "input" else write.role
        return name in self.policy.writes

    # Further runs

    def run(
        self,
        cotangents: Mapping[str, Leaf] | CotangentMaker | None = None,
        *,
        leaves: Sequence[Leaf] | None = None,
        function: Function | None = None,
        run_as: FlatFunction | None = None,
        seed: int | None = None,
        writes: bool = False,
        backward_passes: int = 1,
    ) -> Observation:
        """Run both passes with no guards. What is not given is as in the first run.

        `observe` describes `run_as`, `writes` and `backward_passes`.
        """
        function = function or self.problem.subject
        if isinstance(cotangents, Mapping):
            cotangents = self._for_outputs_of(function, cotangents)
        leaves = self.problem.leaves if leaves is None else leaves
        with self._precision_of(function, leaves):
            return observe(
                function,
                leaves,
                cotangents or self._cotangents,
                self.policy.seed if seed is None else seed,
                run_as=run_as,
                writes=writes,
                backward_passes=0 if self.policy.forward_only else backward_passes,
            )

    def evaluate(self, function: Function, leaves: Sequence[Leaf]) -> Values:
        """Run a forward pass, and return its outputs under the subject's names for them."""
        source = function.source or function
        with self._precision_of(source, leaves):
            outputs = evaluate(function, leaves, self.policy.seed)
        names = self._output_names(source)
        return {names[path]: y.value for path, y in zip(source.output_paths, outputs, strict=True)}

    def infer(self) -> list[Fetched]:
        """Run the subject's forward pass as inference does, where it knows of no gradient."""
        return evaluate(self.problem.subject, self.problem.leaves, self.policy.seed, inference=True)

    def call(self, work: Callable[[Arrays], T], leaves: Sequence[Leaf], phase: Phase) -> T:
        """Call `work`, which transforms and runs f itself, on fresh arrays for the leaves."""
        return call_on_arrays(self.backend, leaves, self.policy.seed, work, phase)

    def watch(self, work: FlatFunction, leaves: Sequence[Leaf]) -> Watched:
        """Like `call`, with the guards on."""
        return watch(self.backend, work, leaves, self.policy.seed)

    def training_loop(self) -> AbstractContextManager[Loop]:
        return training_loop(self.problem.subject, self.problem.leaves, self.policy.seed)

    def run_in_outline(self, sizes: Mapping[str, int]) -> None:
        """Run both passes at sizes that may be too large to hold, for the kernels they launch."""
        assert self.problem.outlined
        large = self.problem.outlined(sizes)
        self.call(lambda _: self.backend.run_in_outline(large.subject, large.leaves), [], "forward")

    def jvp(self, given: Sequence[Leaf], only: str | None = None) -> dict[str, Fetched]:
        """Return the outputs' tangents, given the inputs and the tangents of all or `only` one."""
        subject = self.problem.subject
        leaves = [replace(x, grad=x.grad and only in (None, x.path)) for x in self.problem.leaves]
        function = self.cached(
            ("jvp", only),
            lambda: Function(self.backend, lambda a: tangents_of(subject, leaves, a), subject.site),
        )
        with self._precision_of(subject, given), self.retrying_eagerly(function, given):
            tangents = evaluate(function, given, self.policy.seed)
        pairs = zip(self.observation.outputs, tangents, strict=True)
        return {y.path: replace(t, path=y.path) for y, t in pairs if is_inexact(y.info.dtype)}

    @contextmanager
    def retrying_eagerly(self, function: Function, leaves: Sequence[Leaf]) -> Iterator[None]:
        """If a staged run fails inside, run eagerly, where a missing rule is `Unsupported`."""
        try:
            yield
        except RunFailed:
            self.call(function, leaves, "forward")
            raise

    def _for_outputs_of(self, function: Function, cotangents: Mapping[str, Leaf]) -> CotangentMaker:
        """Carry the subject's cotangents over to the outputs of `function`, in their dtypes."""

        def make(outputs: Sequence[Fetched]) -> list[Leaf | None]:
            names = self._output_names(function)
            given = [cotangents.get(names[output.path]) for output in outputs]
            return [
                leaf and replace(output.as_leaf(leaf.value), layout=leaf.layout, view=leaf.view)
                for output, leaf in zip(outputs, given, strict=True)
            ]

        return make

    def _output_names(self, function: Function) -> dict[str, str]:
        """Map a function's output paths to the subject's, by position if the names differ."""
        ours, theirs = list(self.outputs), function.output_paths
        by_position = len(ours) == len(theirs) and set(ours) != set(theirs)
        return dict(zip(theirs, ours if by_position else theirs, strict=True))

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave the first time, or raise its `RunFailed` again."""
        if key not in self._cache:
            try:
                self._cache[key] = make()
            except RunFailed as failure:
                self._cache[key] = failure
        if isinstance(outcome := self._cache[key], RunFailed):
            raise outcome
        return cast(T, outcome)

    # With other cotangents and layouts

    @cached_property
    def cotangent_kinds(self) -> Sequence[CotangentKind]:
        """The kinds to try after the random cotangent."""
        policy = self.policy
        further = kinds.further_kinds(self.inexact_outputs, policy.seed, quick=policy.quick)
        # A loss sends back exactly 1, for which a rule may have a path of its own.
        ones = [kinds.ONES] if self.tries_rules else []
        return [] if policy.one_cotangent or policy.added_loss else [*further, *ones]

    def run_with(self, kind: CotangentKind, *, eager: bool = False) -> Observation:
        run_as = self.problem.subject if eager else None
        return self.cached((kind, eager), lambda: self.run(kind.make, run_as=run_as, writes=True))

    def runs_by_cotangent(self) -> Iterator[tuple[CotangentKind | None, Observation]]:
        """Yield the first run, then one for each further kind of cotangent that does not raise."""
        yield None, self.observation
        for kind in self.cotangent_kinds:
            with suppress(RunFailed):
                yield kind, self.run_with(kind)

    @cached_property
    def layout_changes(self) -> Sequence[LayoutChange]:
        if not self.backend.mutable:
            return []
        leaves, cotangents = self.problem.leaves, self.observation.cotangents
        has_views, quick = self.backend.has_views, self.policy.quick
        return list(layout_changes(leaves, cotangents, has_views=has_views, quick=quick))

    def run_in_layout(self, change: LayoutChange, like: Observation) -> Observation:
        """Repeat a run in other layouts. Only the first is kept, to serve as a rerun too."""

        def run() -> Observation:
            leaves = change.of_inputs(self.problem.leaves)
            return self.run(change.of_cotangents(like.cotangents), leaves=leaves)

        is_first = like is self.observation and change == self.layout_changes[0]
        return self.cached(change, run) if is_first else run()

    # In float64

    @cached_property
    def float64_leaves(self) -> Sequence[Leaf]:
        return widened(self.problem.leaves)

    def _precision_of(
        self, function: Function, leaves: Sequence[Leaf]
    ) -> AbstractContextManager[object]:
        """Return the context that makes a run on widened leaves float64 throughout."""
        wanted = any(leaf.is_widened for leaf in leaves)
        return widening() if wanted and self._widens(function) else nullcontext()

    def narrow_dtypes(self, function: Function) -> Collection[str]:
        def find() -> Sequence[str]:
            look = function.backend.inspector.narrow_dtypes
            return list(self.inspect(look, function, self.float64_leaves))

        return self._fact_about(function, "narrow dtypes", find)

    def _widens(self, function: Function) -> bool:
        """Return whether to widen a function's casts: not if they are its point."""

        def distance(context: AbstractContextManager[object]) -> float:
            with suppress(RunFailed, Unsupported), context:
                outputs = evaluate(function, self.float64_leaves, self.policy.seed)
                names = self._output_names(function)
                return relative_distance({names[y.path]: y.value for y in outputs}, self.outputs)
            return math.inf

        def decide() -> bool:
            if isinstance(self.outcome, RunFailed) or not self.narrow_dtypes(function):
                return False
            if (wide := distance(widening())) <= rounding_rtol(FLOAT64):
                return not in_float64(self.problem.leaves)
            return wide <= CASTS_MOVE_RTOL or wide < 2 * distance(nullcontext())

        return self.cached(("widens", function), decide)

    def _fact_about(
        self, function: Function, name: str, find: Callable[[], Sequence[T]]
    ) -> Sequence[T]:
        """Return what `find` gives, and keep it with the function, for every input.

        If f raises, return nothing and keep that for this trial alone.
        """

        def if_supported() -> Sequence[T]:
            with suppress(Unsupported):
                return find()
            return ()

        key = name, *((leaf.dtype, leaf.grad) for leaf in self.problem.leaves)
        with suppress(RunFailed):
            return self.cached((function, key), lambda: function.remembered(key, if_supported))
        return ()

    def float64_run(self, function: Function, like: Observation) -> Observation:
        """Run both passes of a function in float64, with the cotangents of another run."""
        if function is self.problem.subject and self.is_float64:
            return like

        def run() -> Observation:
            return self.run(like.cotangents, leaves=self.float64_leaves, function=function)

        return self.cached(("float64 run", function), run) if like is self.observation else run()

    def float64_outputs(self, function: Function) -> Values:
        def outputs() -> Values:
            if function is self.problem.subject and not (self.policy.quick or self.is_float64):
                # It will be differentiated too, and one compiled program can serve for both.
                try:
                    return values(self.float64_run(function, self.observation).outputs)
                except RunFailed as failure:
                    if failure.phase == "forward":
                        raise
            return self.evaluate(function, self.float64_leaves)

        return self.cached(("float64 outputs", function), outputs)

    def runs_in_float64(self, function: Function) -> bool:
        try:
            return same_shapes(self.float64_outputs(function), self.outputs)
        except (RunFailed, Unsupported):
            return False

    @cached_property
    def is_exact_in_float64(self) -> bool:
        """Whether the subject, given float64, gives what the reference does."""
        functions = self.problem.subject, self.problem.reference
        if not all(map(self.runs_in_float64, functions)):
            return False
        ours, theirs = map(self.float64_outputs, functions)
        by_design = self.problem.value_reference is not None
        return ours is theirs or by_design or within(ours, theirs, SAME_FUNCTION_RTOL)

    # Looking inside

    def inspect(
        self, look: Callable[[FlatFunction, Arrays], T], function: Function, leaves: Sequence[Leaf]
    ) -> T:
        """Call an inspector's method on a function of the differentiated leaves."""

        def work(arrays: Arrays) -> T:
            return look(*with_fixed_leaves(function, leaves, arrays))

        return call_on_arrays(function.backend, leaves, self.policy.seed, work, "forward")

    def run_without_rules(self, function: Function) -> Observation:
        with function.backend.inspector.without_rules():
            return self.run(self.observation.cotangents, function=function, run_as=function)

    def stops_in(self, function: Function, leaves: Sequence[Leaf]) -> Sequence[Stop]:
        def find() -> Sequence[Stop]:
            with self._precision_of(function, leaves):
                return self.inspect(function.backend.inspector.stops, function, leaves)

        return self._fact_about(function, "stops", find)

    def holding(
        self, function: Function, leaves: Sequence[Leaf], stops: Collection[Stop]
    ) -> Function:
        """Return the function with its stopped values held at those that `leaves` give."""
        backend, varying = function.backend, [leaf.grad for leaf in leaves]

        def hold(origin: Arrays) -> FlatFunction:
            return backend.inspector.holding(function, origin, varying, stops)

        with self._precision_of(function, leaves):
            held = call_on_arrays(backend, leaves, self.policy.seed, hold, "forward")
        return Function(backend, held, function.site, source=function)

    # With other seeds

    @cached_property
    def is_random(self) -> bool:
        """Whether f depends on the seed, by more than the order of atomic additions explains."""
        first, rtol = self.observation, gross_rtol(self.epsilon) / 4
        for offset in range(1, 1 + _OTHER_SEEDS):
            run = self.run(seed=self.policy.seed + offset)
            pairs = (
                (values(run.outputs), self.outputs),
                (values(run.gradients), values(first.gradients)),
            )
            if not all(same_shapes(*pair) and within(*pair, rtol) for pair in pairs):
                return True
        return False

    def may_draw_otherwise(self, *, elsewhere: bool) -> bool:
        """Return whether a run may get other numbers. `elsewhere` is another dtype or device."""
        return self.is_random or (elsewhere and self.draws.own_seed)

    @cached_property
    def draws(self) -> Draws:
        with suppress(RunFailed, Unsupported):
            subject = self.problem.subject
            return self.inspect(self.backend.inspector.draws, subject, self.problem.leaves)
        return Draws()

    def drew_other_numbers(
        self,
        outputs: Values,
        gradients: tuple[Values, Values] | None = None,
        *,
        elsewhere: bool = True,
    ) -> bool:
        """Return whether other random numbers explain a run's gross difference from the first."""
        rtol = gross_rtol(self.epsilon) / 4
        if not same_shapes(outputs, self.outputs) or not within(outputs, self.outputs, rtol):
            return self.may_draw_otherwise(elsewhere=elsewhere)
        if gradients is None or not self._may_hide_a_mask(outputs):
            return False
        return relative_distance(*gradients) > rtol and self.may_draw_otherwise(elsewhere=elsewhere)

    def _may_hide_a_mask(self, outputs: Values) -> bool:
        """A mask over zeros changes only the gradient, and one inside a loss hardly shows in it."""
        if sum(leaf.value.size for leaf in self.differentiated) > _FEW_ELEMENTS:
            return not identical(outputs, self.outputs)
        has_zeros = not all(leaf.value.all() for leaf in self.differentiated)
        is_loss = sum(output.size for output in outputs.values()) == 1
        return has_zeros or (is_loss and not identical(outputs, self.outputs))

    # For hand-written rules, which often have a path for a frozen input or an unused output

    @property
    def tries_rules(self) -> bool:
        """Whether to make the runs that only a hand-written rule can fail."""
        return self.ran_rules and not self.policy.quick

    @property
    def ran_rules(self) -> bool:
        return bool(self.recorder.rule_sites or self.recorder.compiled_rules)

    @property
    def leaves_tried_alone(self) -> Sequence[Leaf]:
        # torch documents that a reentrant checkpoint needs a gradient for one of its inputs.
        several = self.tries_rules and len(self.differentiated) > 1 and not self.recorder.reentered
        leaves = self.differentiated if several else []
        return leaves[:_ALONE_IN_A_MODEL] if self.is_model else leaves

    @cached_property
    def with_frozen_inputs(self) -> Mapping[str, "Trial"]:
        """A guarded trial with each leaf alone differentiated, by its label."""
        trials = {}
        for leaf in self.leaves_tried_alone:
            leaves = [replace(x, grad=x is leaf) for x in self.problem.leaves]
            with suppress(Unsupported):
                alone = Trial(replace(self.problem, leaves=leaves))
                trials[f"with only {leaf.path} differentiated,"] = alone
        return trials

    @cached_property
    def partial_uses(self) -> Mapping[str, "Trial"]:
        """The guarded trials with frozen inputs or unused outputs that did not raise."""
        if not self.tries_rules or isinstance(self.outcome, RunFailed):
            return {}
        trials = dict(self.with_frozen_inputs)
        for kind in kinds.each_output_alone(self.inexact_outputs, self.policy.seed):
            with suppress(Unsupported):
                trials[f"with {kind.name},"] = Trial(self.problem, kind.make)
        return {how: t for how, t in trials.items() if isinstance(t.outcome, Observation)}


def coarsest_epsilon(dtypes: Iterable[str]) -> float:
    return max((epsilon(dtype) for dtype in set(dtypes) if is_inexact(dtype)), default=FLOAT64)


def in_float64(leaves: Sequence[Leaf]) -> bool:
    return all(leaf.dtype == widest(leaf.dtype) for leaf in leaves)


def widened(leaves: Iterable[Leaf]) -> list[Leaf]:
    leaves = list(leaves)
    return each(Leaf.widened, leaves, host_elements(leaf.value for leaf in leaves))


def renamed(leaves: Iterable[Leaf], role: str, **changes: Any) -> list[Leaf]:
    """Return the leaves under the paths "role(path)", so that they can stand beside the inputs."""
    return [replace(leaf, path=f"{role}({leaf.path})", **changes) for leaf in leaves]
