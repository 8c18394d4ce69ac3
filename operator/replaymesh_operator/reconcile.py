"""One pass over one buffer: observe, decide, record the decision, act, and report.

A pass depends on what is there now, never on what happened, so it may be repeated or cut short.
"""

from __future__ import annotations

import dataclasses
import logging
import time

from replaymesh.model.config import DATA_PORT, BufferConfig
from replaymesh.model.errors import InvalidInput
from replaymesh.model.membership import Membership, next_step, replicas
from replaymesh.model.report import ShardReport
from replaymesh.model.settings.resource import BufferSpec, spec_from_manifest
from replaymesh.protocol import messages as m
from replaymesh.transport.addresses import join_address
from replaymesh.transport.requests import ask_shards, exchange
from replaymesh_operator import diagnosis, names, status
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.children import may_restart, wanted_children
from replaymesh_operator.diagnosis import Answers, worst
from replaymesh_operator.exposure import why_no_address
from replaymesh_operator.membership import (
    recorded_membership,
    resize_problem,
    vacant_ordinals,
    versioned_config,
)
from replaymesh_operator.memory import with_safe_memory
from replaymesh_operator.names import Child, Json
from replaymesh_operator.observed import Observed, dig, digest, is_deleted, is_running, observe
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import check_override
from replaymesh_operator.problem import Problem
from replaymesh_operator.secret_values import admin_credentials, secret_values
from replaymesh_operator.status import Verdict
from replaymesh_operator.volumes import tend_volumes

logger = logging.getLogger(__name__)

# Watches report changes in the cluster, but the shards have to be polled.
CHANGING_POLL_SECONDS = 1
STEADY_POLL_SECONDS = 10
#: In case a watch has missed something, the cluster is read afresh this often.
RESYNC_SECONDS = 600
#: Long enough that a busy shard is not reported as unreachable.
ASK_SECONDS = 4

_SUSPENDED = Problem("Suspended", "No shard runs. Set suspend to false to resume.")
_PAUSED = Problem("Paused", f"Nothing is changed until the annotation {names.PAUSED} is removed.")


class Reconciler:
    """Keeps one buffer as specified. All that it keeps but `_secrets` is only a cache."""

    def __init__(self, api: Api, name: str, options: Options) -> None:
        self._api = api
        self._name = name
        self._options = options
        #: One of metrics.STATES, once known.
        self.state: str | None = None
        self._observed: Observed | None = None
        self._observed_at = 0.0
        self._uid = ""
        #: For each child, a digest of what we last applied, and the version that this gave.
        self._applied: dict[Child, tuple[str, str]] = {}
        #: What running shards were given, in case their Secret is deleted.
        self._secrets: dict[str, str] = {}

    def run(self, changed: bool) -> float | None:
        """Make a pass. Returns the seconds until the next, or None if the buffer is gone.

        `changed` says whether a watch has seen something since the last pass.
        """
        observed, self._observed = self._observed, None  # A pass that fails keeps nothing.
        if observed is None or changed or time.monotonic() - self._observed_at > RESYNC_SECONDS:
            observed, self._observed_at = observe(self._api, self._name), time.monotonic()
        if observed is None:
            return None
        if observed.uid != self._uid:
            self._uid, self._applied, self._secrets = observed.uid, {}, {}

        verdict, figures = self._converge(observed)
        events = status.events(observed, verdict, time.time())
        self._write_status(observed, figures | status.conditions(observed, verdict, time.time()))
        for event in events:
            self._tell(observed, event)

        self.state = "ready" if verdict.ready is None else "not_ready"
        if verdict.ready is _SUSPENDED:
            self.state = "suspended"
            if verdict.settled in (None, _PAUSED):
                return RESYNC_SECONDS
        if not observed.strangers:  # Those are not watched, so they are read again at each pass.
            self._observed = observed
        return CHANGING_POLL_SECONDS if _is_changing(verdict.settled) else STEADY_POLL_SECONDS

    def _converge(self, observed: Observed) -> tuple[Verdict, Json]:
        try:
            spec = spec_from_manifest(observed.buffer["spec"])
            check_override(spec.pod_template)
        except InvalidInput as error:
            return _blocked(observed, Problem("InvalidSpec", f"{error}. Nothing was changed."))
        needed = {names.POLICY: self._options.network_policy, names.EXTERNAL_SERVICE: spec.expose}
        observed.strangers = [child for child in observed.strangers if needed.get(child, True)]
        if taken := [child for child in observed.strangers if child in names.FOR_SHARDS]:
            message = (
                f"{taken[0].kind.name} {observed.name}{taken[0].suffix} exists and does not belong"
                " to this buffer, so it is left alone. Delete it, or give the buffer another name."
            )
            return _blocked(observed, Problem("NameTaken", message))

        self._secrets = secret_values(observed, spec, self._secrets)
        membership = recorded_membership(observed, spec)
        answers = self._ask(observed, membership.uid)
        pending: Problem | None = _PAUSED
        if not observed.is_set(names.PAUSED):
            membership, answers, pending = self._act(observed, spec, membership, answers)
        verdict = _verdict(observed, spec, membership, answers, pending)
        return verdict, status.figures(observed, spec, membership, _reports(answers))

    def _act(
        self, observed: Observed, spec: BufferSpec, membership: Membership, answers: Answers
    ) -> tuple[Membership, Answers, Problem | None]:
        reports = _reports(answers)
        spec, held_back = with_safe_memory(observed, spec, reports)
        vacant = vacant_ordinals(observed, membership)
        existing = observed.pods.keys() | observed.claims.keys()
        membership, obstacle = next_step(membership, spec, reports, vacant, existing)
        resizing = None if obstacle is None else resize_problem(obstacle, spec)
        membership, config = versioned_config(observed, spec, membership, reports, time.time())
        # Recorded first, so that no epoch ever stands for two configs.
        self._write_status(observed, {"membership": dataclasses.asdict(membership)})
        if any(report.epoch < config.epoch for report in reports.values()):
            answers = self._ask(observed, membership.uid, config)

        count = replicas(membership, spec)
        wanted = wanted_children(observed, spec, self._options, config, self._secrets, count)
        refusal = None
        try:
            for child in names.FOR_SHARDS:
                self._apply(observed, child, wanted.get(child))
            self._replace_stuck_pods(observed)
            if spec.storage:
                answering = reports.keys()
                refusal = tend_volumes(self._api, observed, spec.storage, membership, answering)
        except ApiError as error:
            refusal = _rejected(error, "podTemplate")
        # Apart from the rest, so that neither's refusal holds the other up.
        try:
            self._apply(observed, names.EXTERNAL_SERVICE, wanted.get(names.EXTERNAL_SERVICE))
        except ApiError as error:
            refusal = worst([refusal, _rejected(error, "expose")])
        too_old = self._check_default_table(observed, config, answers)
        return membership, answers, refusal or resizing or held_back or too_old

    def _check_default_table(
        self, observed: Observed, config: BufferConfig, answers: Answers
    ) -> Problem | None:
        reports = _reports(answers)
        answering = {o: address for o, address in _addresses(observed).items() if o in reports}
        if config.default_table is None or not answering:
            return None
        credentials = admin_credentials(self._secrets)
        calls = exchange(answering, config.uid, credentials, m.Hello(), ASK_SECONDS)
        held = {
            ordinal: BufferConfig.from_json(call.answer.config)
            for ordinal, call in calls.items()
            if isinstance(call.answer, m.Welcome)
        }
        return diagnosis.why_default_is_unknown(observed, config, held)

    def _ask(self, observed: Observed, uid: str, config: BufferConfig | None = None) -> Answers:
        if not (addresses := _addresses(observed)):
            return {}
        credentials = admin_credentials(self._secrets)
        return ask_shards(addresses, uid, credentials, config=config, timeout=ASK_SECONDS)

    def _apply(self, observed: Observed, child: Child, wanted: Json | None) -> None:
        """Apply a child, unless neither it nor its wanted form has changed since the last time."""
        found = observed.children.get(child)
        if wanted is None:
            if found is not None and not is_deleted(found):  # A load balancer takes time to go.
                self._api.delete(child.kind, found)
                del observed.children[child]
            return
        wish = digest(wanted)
        if self._applied.get(child) != (wish, dig(found, "metadata", "resourceVersion")):
            found = observed.children[child] = self._api.apply(child.kind, wanted, over=found)
            self._applied[child] = (wish, found["metadata"]["resourceVersion"])

    def _replace_stuck_pods(self, observed: Observed) -> None:
        """Recreate outdated pods that are not running: no data is lost, and it may fix them."""
        for pod in observed.outdated_pods():
            if not is_running(pod) and not is_deleted(pod):
                self._api.delete(names.POD, pod)

    def _write_status(self, observed: Observed, changes: Json) -> None:
        old = observed.buffer.get("status", {})
        new = {key: value for key, value in (old | changes).items() if value is not None}
        if new != old:
            kind = names.REPLAY_BUFFER
            observed.buffer = self._api.replace_part(kind, observed.buffer, "/status", new)

    def _tell(self, observed: Observed, event: Json) -> None:
        level = logging.WARNING if event["type"] == "Warning" else logging.INFO
        about = {"namespace": observed.namespace, "buffer": observed.name}
        logger.log(level, "%s", event["message"], extra=about | {"reason": event["reason"]})
        try:
            self._api.create(names.EVENT, event)
        except ApiError as error:  # The status already says the same, so the pass has not failed.
            logger.warning("Could not record an Event: %s", error, extra=about)


def _is_changing(obstacle: Problem | None) -> bool:
    # A watch reports a load balancer's address, which may never come.
    if obstacle is None or obstacle.reason == "AddressPending":
        return False
    # One missed answer must not hold new settings back for a whole steady poll.
    return obstacle.passing or obstacle.reason == "Unreachable"


def _rejected(error: ApiError, setting: str) -> Problem:
    """Raises the error again if another attempt may succeed."""
    if error.passing:
        raise error
    advice = f"Check {setting}, quotas and admission policies."
    return Problem("Rejected", f"The API server refuses a change. {advice} {error}")


def _addresses(observed: Observed) -> dict[int, str]:
    return {
        ordinal: join_address(ip, DATA_PORT)
        for ordinal, pod in observed.pods.items()
        if is_running(pod) and not is_deleted(pod) and (ip := dig(pod, "status", "podIP"))
    }


def _reports(answers: Answers) -> dict[int, ShardReport]:
    return {o: answer for o, answer in answers.items() if isinstance(answer, ShardReport)}


def _blocked(observed: Observed, problem: Problem) -> tuple[Verdict, Json]:
    """Nothing may be changed, but shards that were started earlier may well be serving."""
    members = dig(observed.buffer, "status", "membership", "members")
    serving = members and diagnosis.why_not_ready(observed, range(members), {}) is None
    return Verdict(ready=None if serving else problem, settled=problem), {}


def _verdict(
    observed: Observed,
    spec: BufferSpec,
    membership: Membership,
    answers: Answers,
    pending: Problem | None,
) -> Verdict:
    # It comes last, as it may stay for good and would hide the progress of the rest.
    no_address = why_no_address(observed, spec.expose)
    if spec.suspend and not (pending is _PAUSED and observed.pods):
        stopping = Problem("Suspending", "The shards are stopping.", passing=True)
        settled = pending or (stopping if observed.pods else no_address)
        return Verdict(ready=_SUSPENDED, settled=settled)
    ready = diagnosis.why_not_ready(observed, range(membership.members), answers)
    if ready is not None and names.SHARDS not in observed.children:
        ready = pending or ready
    obstacles = [
        pending,
        diagnosis.why_restarting(observed, may_restart(observed, spec)),
        diagnosis.why_not_ready(observed, range(replicas(membership, spec)), answers),
        diagnosis.why_behind(observed, membership.members, membership.epoch, answers),
    ]
    degraded = diagnosis.why_degraded(observed, answers, time.time())
    return Verdict(ready=ready, settled=worst(obstacles) or no_address, degraded=degraded)
