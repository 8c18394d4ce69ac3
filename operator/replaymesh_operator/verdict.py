"""Weighs all that a pass has found, and picks the problem that each condition reports."""

from __future__ import annotations

import dataclasses

from replaymesh.model.membership import Membership, replicas
from replaymesh.model.settings.resource import BufferSpec
from replaymesh_operator import diagnosis, names
from replaymesh_operator.backups import backup_failed
from replaymesh_operator.children import may_restart
from replaymesh_operator.exposure import why_no_address
from replaymesh_operator.losses import why_data_is_lost
from replaymesh_operator.names import Json
from replaymesh_operator.nodes import is_on_lost_node, node_lost
from replaymesh_operator.observed import Observed, dig
from replaymesh_operator.problem import Problem, worst
from replaymesh_operator.shards import Answers
from replaymesh_operator.status import Verdict

SUSPENDED = Problem("Suspended", "No shard runs. Set suspend to false to resume.")
PAUSED = Problem("Paused", f"Nothing is changed until the annotation {names.PAUSED} is removed.")


@dataclasses.dataclass(kw_only=True)
class Outcome:
    #: As it was acted on, without the edits that are held back.
    spec: BufferSpec
    membership: Membership
    answers: Answers
    #: What the pass could not do yet.
    pending: Problem | None = None
    #: Why clients may not come, though the shards run.
    closed: Problem | None = None
    #: By ordinal: why a shard is not ready, where its pod does not show that.
    causes: dict[int, Problem] = dataclasses.field(default_factory=dict)


def blocked(observed: Observed, problem: Problem, now: float) -> Verdict:
    """Nothing may be changed, but shards that were started earlier may well be serving."""
    members = dig(observed.status, "membership", "members")
    is_serving = members and diagnosis.why_not_ready(observed, range(members), {}) is None
    ready = None if is_serving and names.CONNECTION_SECRET in observed.children else problem
    return Verdict(ready=ready, settled=problem, degraded=_degraded(observed, {}, {}, now))


def judge(observed: Observed, outcome: Outcome, status: Json, now: float) -> Verdict:
    """`status` is the one that is about to be written."""
    spec, membership, answers = outcome.spec, outcome.membership, outcome.answers
    pending, degraded = outcome.pending, _degraded(observed, answers, status, now)
    causes = outcome.causes | {
        ordinal: node_lost(pod, pod["spec"]["nodeName"])
        for ordinal, pod in observed.pods.items()
        if is_on_lost_node(pod, now)
    }
    # It comes last, as it may stay for good and would hide the progress of the rest.
    no_address = why_no_address(observed, spec.expose)
    if spec.suspend and not (pending is PAUSED and observed.pods):
        stopping = Problem("Suspending", "The shards are stopping.", passing=True)
        settled = worst([pending, *causes.values()]) or (stopping if observed.pods else no_address)
        return Verdict(ready=SUSPENDED, settled=settled, degraded=degraded)
    ready = diagnosis.why_not_ready(observed, range(membership.members), answers, causes)
    if ready is not None and names.SHARDS not in observed.children:
        ready = pending or ready
    ready = ready or outcome.closed
    if ready is None and names.CONNECTION_SECRET not in observed.children:
        ready = pending
    obstacles = [
        pending,
        diagnosis.why_restarting(observed, may_restart(observed, spec)),
        diagnosis.why_not_ready(observed, range(replicas(membership, spec)), answers, causes),
        *causes.values(),  # Also of a pod that a scale-down waits to be rid of.
        diagnosis.why_behind(observed, membership.members, membership.epoch, answers),
        outcome.closed,
    ]
    return Verdict(ready=ready, settled=worst(obstacles) or no_address, degraded=degraded)


def _degraded(observed: Observed, answers: Answers, status: Json, now: float) -> Problem | None:
    """The gravest gives the reason, and the message tells of all."""
    status = status or observed.status
    failure = status.get("backupFailure")
    candidates = [
        why_data_is_lost(observed, status.get("dataLoss") or [], now),
        diagnosis.why_degraded(observed, answers, now),
        backup_failed(observed, failure) if failure else None,
    ]
    problems = [problem for problem in candidates if problem]
    message = " ".join(problem.message for problem in problems)
    return Problem(problems[0].reason, message) if problems else None
