"""The operator's requests to a buffer's running shards."""

from __future__ import annotations

from collections.abc import Mapping, Set

from replaymesh.model.config import DATA_PORT, BufferConfig
from replaymesh.model.errors import Error
from replaymesh.model.report import ShardReport
from replaymesh.protocol import messages as m
from replaymesh.transport.addresses import join_address
from replaymesh.transport.requests import ask_shards, exchange
from replaymesh_operator.observed import Observed, dig, is_running
from replaymesh_operator.secret_values import admin_credentials

#: Long enough that a busy shard is not reported as unreachable.
ASK_SECONDS = 4

Answers = Mapping[int, ShardReport | Error]


def reports_among(answers: Answers) -> dict[int, ShardReport]:
    return {o: answer for o, answer in answers.items() if isinstance(answer, ShardReport)}


class Shards:
    def __init__(self, observed: Observed, uid: str, secrets: Mapping[str, str], asked: Set[int]):
        self._uid, self._credentials = uid, admin_credentials(secrets)
        self._addresses = {
            ordinal: join_address(ip, DATA_PORT)
            for ordinal, pod in observed.pods.items()
            if ordinal in asked and is_running(pod) and (ip := dig(pod, "status", "podIP"))
        }

    def ask(self, config: BufferConfig | None = None) -> Answers:
        """For their reports, after offering them `config`."""
        if not self._addresses:
            return {}
        whom = (self._addresses, self._uid, self._credentials)
        return ask_shards(*whom, config=config, timeout=ASK_SECONDS)

    def configs(self, answering: Set[int]) -> dict[int, BufferConfig]:
        """Each one's own."""
        addresses = {o: address for o, address in self._addresses.items() if o in answering}
        if not addresses:
            return {}
        calls = exchange(addresses, self._uid, self._credentials, m.Hello(), ASK_SECONDS)
        return {
            ordinal: BufferConfig.from_json(call.answer.config)
            for ordinal, call in calls.items()
            if isinstance(call.answer, m.Welcome)
        }
