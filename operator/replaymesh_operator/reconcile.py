"""One pass over one buffer: observe, decide, record the decision, act, and report.

A pass depends on what is there now, never on what happened, so it may be repeated or cut short.
"""

from __future__ import annotations

import dataclasses
import time

from replaymesh.model.config import BufferConfig
from replaymesh.model.errors import InvalidInput, sentences
from replaymesh.model.membership import Membership, next_step, replicas
from replaymesh.model.settings.resource import BufferSpec, spec_from_manifest
from replaymesh.model.summary import Reading
from replaymesh_operator import (
    admission,
    adoption,
    backups,
    diagnosis,
    inherited,
    initialization,
    names,
    status,
)
from replaymesh_operator.api import Api, ApiError
from replaymesh_operator.children import Plan, may_restart, wanted_children
from replaymesh_operator.flow import FlowMeter
from replaymesh_operator.initialization import Initialization
from replaymesh_operator.losses import recorded_accounts, updated_accounts
from replaymesh_operator.membership import (
    recorded_config,
    recorded_membership,
    resize_problem,
    vacant_ordinals,
    versioned_config,
)
from replaymesh_operator.memory import with_safe_memory
from replaymesh_operator.names import Child, Json
from replaymesh_operator.nodes import is_on_lost_node
from replaymesh_operator.observed import Observed, dig, digest, is_deleted, observe
from replaymesh_operator.options import Options
from replaymesh_operator.pod_template import check_override, current_template, kept_template
from replaymesh_operator.pods import PodKeeper
from replaymesh_operator.problem import Problem, worst
from replaymesh_operator.reporting import Reporter
from replaymesh_operator.secret_values import has_new_values, must_stop_all, secret_values
from replaymesh_operator.shards import Answers, Shards, reports_among
from replaymesh_operator.status import Verdict
from replaymesh_operator.tables import TablePlan, plan_tables
from replaymesh_operator.verdict import PAUSED, SUSPENDED, Outcome, blocked, judge
from replaymesh_operator.volumes import tend_volumes

# Watches report changes in the cluster, but the shards have to be polled.
CHANGING_POLL_SECONDS = 1
STEADY_POLL_SECONDS = 10
#: In case a watch has missed something, the cluster is read afresh this often.
RESYNC_SECONDS = 600


class Reconciler:
    """Keeps one buffer as specified. All that it keeps but `_secrets` is only a cache."""

    def __init__(self, api: Api, name: str, options: Options) -> None:
        self._api = api
        self._name = name
        self._options = options
        self._reporter = Reporter(api)
        #: One of metrics.STATES, once known.
        self.state: str | None = None
        self._observed: Observed | None = None
        self._observed_at = 0.0
        self._begin("")

    def _begin(self, uid: str) -> None:
        self._uid = uid
        #: For each child, a digest of what we last applied, and the version that this gave.
        self._applied: dict[Child, tuple[str, str]] = {}
        #: What running shards were given, in case their Secret is deleted.
        self._secrets: dict[str, str] = {}
        self._meter, self._keeper = FlowMeter(), PodKeeper(self._api)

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
            self._begin(observed.uid)

        try:
            verdict, figures = self._converge(observed)
        except InvalidInput as error:
            problem = Problem("InvalidSpec", sentences(str(error), "Nothing was changed."))
            verdict, figures = blocked(observed, problem, time.time()), {}
        self._reporter.report(observed, verdict, figures)

        self.state = "ready" if verdict.ready is None else "not_ready"
        if verdict.ready is SUSPENDED:
            self.state = "suspended"
            if verdict.settled in (None, PAUSED):
                return RESYNC_SECONDS
        if not observed.strangers:  # Those are not watched, so they are read again at each pass.
            self._observed = observed
        return CHANGING_POLL_SECONDS if _is_changing(verdict.settled) else STEADY_POLL_SECONDS

    def _converge(self, observed: Observed) -> tuple[Verdict, Json]:
        spec, now = spec_from_manifest(observed.buffer["spec"]), time.time()
        check_override(spec.pod_template)
        membership = recorded_membership(observed, spec)
        if problem := self._why_blocked(observed, spec, membership):
            return blocked(observed, problem, now), {}

        secrets = secret_values(observed, spec, self._secrets)
        # A pod that was evicted from a lost node may still answer, and then it is not forced out.
        asked = {
            o for o, p in observed.pods.items() if not is_deleted(p) or is_on_lost_node(p, now)
        }
        shards = Shards(observed, membership.uid, secrets, asked)
        answers = shards.ask()
        outcome = Outcome(spec=spec, membership=membership, answers=answers, pending=PAUSED)
        if not observed.is_set(names.PAUSED):
            outcome = self._act(observed, outcome, shards, secrets)
        if names.SHARD_SECRET in observed.children:
            self._secrets = secrets

        reports = reports_among(outcome.answers)
        config = recorded_config(observed)
        flow = self._meter.measure(Reading(time.monotonic(), config, reports)) if config else None
        figures = status.figures(observed, outcome.spec, outcome.membership, reports, flow)
        figures |= backups.outcome(observed, spec.backup, now)
        figures |= self._accounts(observed, outcome.membership, outcome.answers)
        verdict = judge(observed, outcome, observed.status | figures, now)
        return dataclasses.replace(verdict, flow=flow), figures

    def _why_blocked(
        self, observed: Observed, spec: BufferSpec, membership: Membership
    ) -> Problem | None:
        needed = {
            names.POLICY: self._options.network_policy,
            names.EXTERNAL_SERVICE: spec.expose,
            names.BACKUPS: spec.backup,
        }
        observed.strangers = [child for child in observed.strangers if needed.get(child, True)]
        if taken := [child for child in observed.strangers if child in names.FOR_SHARDS]:
            return diagnosis.name_taken(observed, taken[0])
        if "membership" not in observed.status and names.SHARDS not in observed.children:
            return adoption.why_not_to_begin(observed, membership)
        return None

    def _accounts(self, observed: Observed, membership: Membership, answers: Answers) -> Json:
        """For the status. What a shard loses during initFrom is loaded again."""
        reports = reports_among(answers)
        accounts = updated_accounts(observed, membership.members, reports, time.time())
        if initialization.is_loading(observed.status.get("initFrom")):
            accounts = dataclasses.replace(accounts, losses=recorded_accounts(observed).losses)
        return {"holdings": accounts.holdings or None, "dataLoss": accounts.losses or None}

    def _act(
        self, observed: Observed, found: Outcome, shards: Shards, secrets: dict[str, str]
    ) -> Outcome:
        spec, membership, answers = found.spec, found.membership, found.answers
        reports = reports_among(answers)
        tables = plan_tables(observed, spec, recorded_config(observed), membership, reports)
        spec, memory_held = with_safe_memory(observed, tables.spec, reports)
        if growth_held := adoption.why_not_to_grow(observed, spec, membership):
            spec = dataclasses.replace(spec, shards=membership.members)

        load = initialization.recorded_state(observed, spec, membership)
        if initialization.is_loading(load):
            load = Initialization(observed, spec, self._options, membership, reports).next_state()
        vacant = vacant_ordinals(observed, membership)
        existing = observed.pods.keys() | observed.claims.keys()
        membership, obstacle = next_step(membership, spec, reports, vacant, existing)
        resizing = None if obstacle is None else resize_problem(obstacle, spec)
        membership, config = self._record(observed, spec, membership, answers, tables, load)
        if any(report.epoch < config.epoch for report in reports.values()):
            answers = shards.ask(config)
            reports = reports_among(answers)

        plan, restart_held = self._plan(observed, spec, membership, config, secrets)
        plan = dataclasses.replace(
            plan,
            is_loading=initialization.is_loading(load),
            is_open=initialization.is_open(observed, load),
        )
        outcome = Outcome(spec=spec, membership=membership, answers=answers)
        refusal = self._carry_out(observed, outcome, plan)
        if plan.is_loading:
            loading = Initialization(observed, spec, self._options, membership, reports)
            outcome.closed = loading.advance(self._api)
        elif not plan.is_open:
            initialization.delete_pod(self._api, observed)
            loaded = Problem("Initializing", "initFrom is loaded.", passing=True)
            outcome.closed = initialization.why_pod_stays(observed) or loaded
        too_old = None
        if config.default_table is not None:
            held = shards.configs(reports.keys())
            too_old = diagnosis.why_default_is_unknown(observed, config, held)
        held_back = (restart_held, growth_held, tables.problem, resizing, memory_held, too_old)
        outcome.pending = worst([refusal, *held_back])
        return outcome

    def _record(
        self,
        observed: Observed,
        spec: BufferSpec,
        membership: Membership,
        answers: Answers,
        tables: TablePlan,
        load: Json | None,
    ) -> tuple[Membership, BufferConfig]:
        """Before anything is done, so that no epoch ever stands for two configs."""
        accounts = self._accounts(observed, membership, answers)
        losses = accounts["dataLoss"] or ()
        membership, config = versioned_config(
            *(observed, spec, membership, reports_among(answers), time.time()),
            replaced=tuple(int(loss["process"]) for loss in losses if "process" in loss),
            removed=tables.removed,
        )
        decisions = {
            "membership": dataclasses.asdict(membership),
            "removedTables": [{"name": name, "epoch": at} for name, at in tables.removed] or None,
            "initFrom": load,
        }
        self._reporter.record(observed, decisions | accounts)
        return membership, config

    def _plan(
        self,
        observed: Observed,
        spec: BufferSpec,
        membership: Membership,
        config: BufferConfig,
        secrets: dict[str, str],
    ) -> tuple[Plan, Problem | None]:
        """With the reason why the shards keep their template, or are all being stopped."""
        template = current_template(observed, spec, self._options, identity=[config.uid, secrets])
        kept, count, problem = kept_template(observed), replicas(membership, spec), None
        is_running = any(not is_deleted(pod) for pod in observed.pods.values())
        if kept and kept != template and is_running and not spec.suspend:
            problem = admission.why_not_to_restart(self._api, observed, template, count)
            template = kept if problem else template
        is_new = has_new_values(observed, secrets, self._secrets)
        if (
            count
            and may_restart(observed, spec)
            and not problem
            and must_stop_all(observed, is_new)
        ):
            count = 0
            problem = Problem("Restarting", "All shards stop, for new credentials.", passing=True)
        plan = Plan(config=config, template=template, replicas=count, secrets=secrets)
        return dataclasses.replace(plan, has_new_secrets=is_new), problem

    def _carry_out(self, observed: Observed, outcome: Outcome, plan: Plan) -> Problem | None:
        """Returns what the API server has refused. No part's refusal holds up another."""
        api, spec, answering = self._api, outcome.spec, reports_among(outcome.answers).keys()
        wanted, problems = wanted_children(observed, spec, self._options, plan), []
        try:
            for child in names.FOR_SHARDS:
                self._apply(observed, child, wanted.get(child))
            inherited.mark_pods(api, observed, spec)
            problems.append(tend_volumes(api, observed, spec, outcome.membership, answering))
        except ApiError as error:
            problems.append(_rejected(error, "podTemplate, inheritedMetadata"))
        try:
            outcome.causes = self._keeper.tend(observed, spec, answering)
            backups.delete_stuck_jobs(api, observed)
        except ApiError as error:
            problems.append(_rejected(error, "the operator's roles"))
        for child, setting in ((names.EXTERNAL_SERVICE, "expose"), (names.BACKUPS, "backup")):
            try:
                self._apply(observed, child, wanted.get(child))
            except ApiError as error:
                problems.append(_rejected(error, setting))
        if names.BACKUPS in observed.strangers:
            problems.append(diagnosis.name_taken(observed, names.BACKUPS))
        return worst(problems)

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


def _is_changing(obstacle: Problem | None) -> bool:
    # A watch reports the end of these, which may never come.
    if obstacle is None or obstacle.reason in ("AddressPending", "VolumeNotResized"):
        return False
    # One missed answer must not hold new settings back for a whole steady poll.
    return obstacle.passing or obstacle.reason == "Unreachable"


def _rejected(error: ApiError, setting: str) -> Problem:
    """Raises the error again if another attempt may succeed."""
    if error.passing:
        raise error
    advice = f"Check {setting}, quotas and admission policies."
    return Problem("Rejected", f"The API server refuses a change. {advice} {error}")
