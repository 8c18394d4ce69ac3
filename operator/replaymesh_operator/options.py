"""What the chart's values decide for every buffer."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    image: str
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: tuple[str, ...] = ()
    #: Where the operator runs. It talks to the shards on their data port.
    operator_namespace: str
    #: The namespaces to serve; none means all.
    namespaces: tuple[str, ...] = ()
    network_policy: bool = True
    metrics_namespace: str = "monitoring"
