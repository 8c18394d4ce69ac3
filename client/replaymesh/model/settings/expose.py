"""A ReplayBuffer's `spec.expose`: a way in for clients outside the cluster."""

from __future__ import annotations

import dataclasses
import ipaddress
import re
from collections.abc import Mapping

from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.declaration import Rule, check_rules, check_settings, setting

LOAD_BALANCER, NODE_PORT = "LoadBalancer", "NodePort"
MAX_SOURCE_RANGES = 64
#: Together these stay below the 256 KiB that Kubernetes allows an object's annotations.
MAX_ANNOTATIONS = 48
MAX_ANNOTATION_LENGTH = 4096

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
RANGE_PATTERN = rf"^({_BYTE}\.){{3}}{_BYTE}/(3[0-2]|[12]?[0-9])$"
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_KEY_PATTERN = f"^({_LABEL}([.]{_LABEL})*/)?[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?$"
_MAX_KEY_LENGTH = 253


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
        object.__setattr__(self, "annotations", _annotations(self.annotations))
        object.__setattr__(self, "source_ranges", _source_ranges(self.source_ranges))
        check_rules(self, EXPOSE_RULES)


def _annotations(given: object) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InvalidInput(f"annotations must be a mapping, got {given!r}")
    # As in Kubernetes, a null leaves the entry out.
    annotations = {key: value for key, value in given.items() if value is not None}
    if len(annotations) > MAX_ANNOTATIONS:
        raise InvalidInput(f"annotations may have at most {MAX_ANNOTATIONS} entries")
    for key, value in annotations.items():
        is_short = isinstance(key, str) and len(key) <= _MAX_KEY_LENGTH
        if not (is_short and re.fullmatch(_KEY_PATTERN, key)):
            raise InvalidInput(f"{KEY_MESSAGE}; got {key!r}")
        if not isinstance(value, str):
            raise InvalidInput(f"annotations: {key} must be text, got {value!r}")
        if len(value) > MAX_ANNOTATION_LENGTH:
            raise InvalidInput(f"annotations: {key} has over {MAX_ANNOTATION_LENGTH} characters")
    return annotations


def _source_ranges(given: object) -> tuple[str, ...]:
    if not isinstance(given, list | tuple):
        raise InvalidInput(f"sourceRanges must be a list, as in [192.0.2.0/24]; got {given!r}")
    if len(given) > MAX_SOURCE_RANGES:
        raise InvalidInput(f"sourceRanges may have at most {MAX_SOURCE_RANGES} entries")
    for text in given:
        if not (isinstance(text, str) and re.fullmatch(RANGE_PATTERN, text)):
            raise InvalidInput(
                "sourceRanges takes IPv4 networks such as 192.0.2.0/24, or 192.0.2.7/32 for one"
                f" address; got {text!r}"
            )
    return tuple(given)


def _starts_its_network(text: str) -> bool:
    interface = ipaddress.IPv4Interface(text)
    return interface.ip == interface.network.network_address


KEY_MESSAGE = (
    f"a key of annotations must look like example.com/name, in at most {_MAX_KEY_LENGTH} characters"
)
KEY_CEL = f"self.all(key, size(key) <= {_MAX_KEY_LENGTH} && key.matches('{_KEY_PATTERN}'))"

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
