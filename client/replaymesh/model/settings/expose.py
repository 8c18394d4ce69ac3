"""A ReplayBuffer's `spec.expose`: a way in for clients outside the cluster."""

from __future__ import annotations

import dataclasses
import ipaddress
import re
from collections.abc import Mapping

from replaymesh.model.errors import InvalidInput, shown
from replaymesh.model.settings.declaration import Rule, check_rules, check_settings, setting
from replaymesh.model.settings.metadata import checked_annotations

LOAD_BALANCER, NODE_PORT = "LoadBalancer", "NodePort"
MAX_SOURCE_RANGES = 64

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
RANGE_PATTERN = rf"^({_BYTE}\.){{3}}{_BYTE}/(3[0-2]|[12]?[0-9])$"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Expose:
    """A Service that leads to the shards' data port."""

    type: str = setting(
        "string", "The type of the Service.", LOAD_BALANCER, choices=(LOAD_BALANCER, NODE_PORT)
    )
    annotations: Mapping[str, str] = setting(
        "custom", "Put on the Service, such as to ask a cloud for an internal load balancer.", {}
    )
    source_ranges: tuple[str, ...] = setting(
        "custom",
        "The IPv4 networks that the load balancer admits, such as 192.0.2.0/24. Default: all.",
        (),
    )

    def __post_init__(self) -> None:
        check_settings(self)
        object.__setattr__(self, "annotations", checked_annotations(self.annotations))
        object.__setattr__(self, "source_ranges", _source_ranges(self.source_ranges))
        check_rules(self, EXPOSE_RULES)


def _source_ranges(given: object) -> tuple[str, ...]:
    if not isinstance(given, list | tuple):
        raise InvalidInput(f"sourceRanges must be a list, as in [192.0.2.0/24]; got {shown(given)}")
    if len(given) > MAX_SOURCE_RANGES:
        raise InvalidInput(f"sourceRanges may have at most {MAX_SOURCE_RANGES} entries")
    for text in given:
        if not (isinstance(text, str) and re.fullmatch(RANGE_PATTERN, text)):
            raise InvalidInput(
                "sourceRanges takes IPv4 networks such as 192.0.2.0/24, or 192.0.2.7/32 for one"
                f" address; got {shown(text)}"
            )
    return tuple(given)


def _starts_its_network(text: str) -> bool:
    interface = ipaddress.IPv4Interface(text)
    return interface.ip == interface.network.network_address


EXPOSE_RULES = (
    Rule(
        "sourceRanges needs type: LoadBalancer, as a node port admits whoever reaches the node",
        lambda expose: expose.type == LOAD_BALANCER or not expose.source_ranges,
        f"self.type == '{LOAD_BALANCER}' || size(self.sourceRanges) == 0",
    ),
    Rule(
        "an entry of sourceRanges has bits set beyond its prefix: write 192.0.2.0/24 for a"
        " network, or 192.0.2.7/32 for one address",
        lambda expose: all(map(_starts_its_network, expose.source_ranges)),
        # Kubernetes 1.29 has no functions for networks in CEL.
        "self.sourceRanges.all(text, [text.replace('/', '.').split('.')].all(n,"
        " (((int(n[0]) * 256 + int(n[1])) * 256 + int(n[2])) * 256 + int(n[3]))"
        f" % {[2 ** (32 - prefix) for prefix in range(33)]}[int(n[4])] == 0))",
    ),
)
