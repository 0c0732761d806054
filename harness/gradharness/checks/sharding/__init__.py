"""`sharding`: replicas agree, and a gradient is laid out as its input is.

The other checks see the ranks as one function, with the first replica standing for all. This one
looks at what each rank holds, and says which collective is to blame for a wrong gradient.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gradharness.backends.distributed import RankLog, engine_of
from gradharness.backends.protocol import Arrays
from gradharness.checks.errors import raised
from gradharness.checks.numeric_trial import NumericTrial
from gradharness.checks.reference.compare import compare_gradients, compare_outputs, findings
from gradharness.checks.sharding.patterns import Suspect
from gradharness.checks.sharding.replicas import other_replicas, whole
from gradharness.core.errors import Unsupported
from gradharness.core.findings import finding, introduced
from gradharness.core.leaves import Leaf
from gradharness.core.results import Finding, Remark, Report
from gradharness.oracle.comparison import identical, same_shapes
from gradharness.run.observe import Fetched, RunFailed, with_fixed_leaves
from gradharness.run.trial import Trial

_REPLICATED_OUTPUT = (
    "an output that is said to be replicated differs between ranks: a collective is missing, or "
    "the output is really sharded or partial"
)


def sharding(trial: NumericTrial) -> Iterator[Report]:
    yield from raised("sharding", trial)
    if not _is_distributed(trial):
        yield Remark("sharding", "not_applicable", "f runs on one device")
        return
    log = log_of(trial)
    reports: list[Report] = [*_outputs(trial, log)]
    reports = reports or [*_on_one_rank(trial, log), *_gradients(trial, trial, log)]
    yield from reports
    yield from _layouts(trial, log)
    if any(isinstance(report, Finding) for report in reports):
        return
    for label, use in trial.partial_uses.items():
        if found := [introduced(label, one) for one in _gradients(trial, use, log_of(use))]:
            yield from found
            return


def _is_distributed(trial: Trial) -> bool:
    run = trial.observation
    arrays: list[Leaf | Fetched] = [*trial.problem.leaves, *run.outputs, *run.gradients.values()]
    return trial.problem.ranks is not None or any(array.sharding for array in arrays)


def log_of(trial: Trial) -> RankLog:
    """Repeat a trial's first run, and log what each rank holds."""
    subject, leaves, backend = trial.problem.subject, trial.problem.leaves, trial.backend
    cotangents, paths = trial.observation.cotangents, list(trial.outputs)
    f = subject.staged if trial.policy.prefer_staged else subject

    def both_passes(arrays: Arrays) -> tuple[Arrays, Arrays]:
        given = dict(zip(cotangents, arrays[len(leaves) :], strict=True))
        outputs, pullback = backend.vjp(*with_fixed_leaves(f, leaves, arrays[: len(leaves)]))
        return outputs, pullback([given.get(path) for path in paths])

    def run(arrays: Arrays) -> RankLog:
        return engine_of(backend).logged(both_passes, subject, leaves, paths, arrays)

    return trial.call(run, [*leaves, *cotangents.values()], "backward")


def _outputs(trial: NumericTrial, log: RankLog) -> Iterator[Finding]:
    for path, parts in log.outputs.items():
        first = {path: whole(parts)}
        for rank, other in other_replicas(parts):
            if wrong := compare_outputs(trial, trial.precision, {path: other}, first).mismatches:
                what, source = f"on rank {rank[1]} the value of", f"on rank {rank[0]} it is"
                yield from findings(
                    trial, "sharding", "forward", wrong, what, source, _REPLICATED_OUTPUT
                )
                break


def _gradients(trial: NumericTrial, use: Trial, log: RankLog) -> Iterator[Finding]:
    """Yield the gradients whose replicas differ, and those that are wrong in a telling way."""
    cotangents, exact = use.observation.cotangents, trial.problem.reference
    failed = use is trial and "gradient" not in trial.policy.skip and _gradient_is_wrong(trial)
    for path in use.observation.gradients:
        suspect = Suspect(trial, path, cotangents, parts := log.gradients.get(path))
        first = {path: whole(parts)} if parts else {}
        for rank, other in other_replicas(parts) if parts else ():
            found = {path: other}
            if wrong := compare_gradients(
                use, trial.precision, found, first, cotangents, exact
            ).mismatches:
                what, source = f"on rank {rank[1]} the gradient of", f"on rank {rank[0]} it is"
                pattern = suspect.why_replicas_differ()
                yield from findings(trial, "sharding", "backward", wrong, what, source, pattern)
                break
        else:
            if failed and (mistake := suspect.mistake()):
                message = f"the gradient of {path} is {mistake}"
                yield trial.finding("sharding", "backward", message, leaf=path)


def _gradient_is_wrong(trial: NumericTrial) -> bool:
    judged = trial.has_elements and trial.gradients_fit(trial.observation)
    return judged and bool(trial.gradient_verdict.findings)


def _layouts(trial: Trial, log: RankLog) -> Iterator[Report]:
    for path, (how, site) in log.misplaced.items():
        message = f"the gradient of {path} is {how}"
        if site:
            yield finding("sharding", "backward", message, site, leaf=path)
        else:
            yield Remark("sharding", "note", f"{message}; no backward rule asked for that")


def _on_one_rank(trial: NumericTrial, log: RankLog) -> Iterator[Report]:
    """Compare the value with that on one rank, which shows a collective too many or too few.

    Correct code may depend on the number of ranks, so a difference fails only if there is also a
    sum of what every rank held alike. A `reference` settles the matter, in the check `value`.
    """
    if trial.problem.reference is not trial.problem.subject:
        return
    differs = _differs_on_one_rank(trial)
    suspects = log.doubled_sums | (log.sums_of_replicas if differs else {})
    for site, count in suspects.items():
        message = (
            f"this sums over {count} ranks what each of them already holds in full\npattern: a "
            f"factor of the group's size ({count}), from a doubled collective. If that is meant, "
            "give a `reference`"
        )
        yield finding("sharding", "forward", message, site or trial.problem.subject.site)
    if differs and not suspects:
        message = (
            "f computes another function on one rank. If it should not, a forward collective is "
            "missing or doubled: give a plain `reference` to hold the value to"
        )
        yield Remark("sharding", "note", message)


def _differs_on_one_rank(trial: NumericTrial) -> bool:
    """Return whether f gives other values on one rank. It may also refuse to run there."""
    ranks, on_ranks = trial.problem.ranks, trial.problem.on_ranks
    if ranks is None or on_ranks is None or ranks.count == 1 or trial.policy.quick:
        return False
    with suppress(RunFailed, Unsupported):
        alone = on_ranks(replace(ranks, mesh=dict.fromkeys(ranks.mesh, 1)))
        pairs = zip(alone.leaves, trial.problem.leaves, strict=True)
        found = trial.evaluate(alone.subject, [replace(x, sharding=a.sharding) for a, x in pairs])
        if identical(found, trial.outputs):
            return False
        if not same_shapes(found, trial.outputs):
            return True
        return bool(compare_outputs(trial, trial.precision, found, trial.outputs).mismatches)
    return False
