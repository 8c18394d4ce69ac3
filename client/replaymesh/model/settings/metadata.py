"""Labels and annotations that a ReplayBuffer asks for on the objects that are made for it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

from replaymesh.model.errors import InvalidInput, shown
from replaymesh.model.settings.declaration import check_settings, setting

#: Together these stay below the 256 KiB that Kubernetes allows an object's annotations.
MAX_ENTRIES = 48
MAX_ANNOTATION_LENGTH = 4096
MAX_LABEL_LENGTH = 63

DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LABEL_PATTERN = f"^({_WORD})?$"
_KEY_PATTERN = f"^({DNS_LABEL}([.]{DNS_LABEL})*/)?{_WORD}$"
_MAX_KEY_LENGTH = 253
KEY_CEL = f"self.all(key, size(key) <= {_MAX_KEY_LENGTH} && key.matches('{_KEY_PATTERN}'))"


def key_message(name: str) -> str:
    return (
        f"a key of {name} must look like example.com/name, in at most {_MAX_KEY_LENGTH} characters"
    )


def _entries(name: str, given: object, max_length: int) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{name} must be a mapping, got {shown(given)}")
    # As in Kubernetes, a null leaves the entry out.
    entries = {key: value for key, value in given.items() if value is not None}
    if len(entries) > MAX_ENTRIES:
        raise InvalidInput(f"{name} may have at most {MAX_ENTRIES} entries")
    for key, value in entries.items():
        is_short = isinstance(key, str) and len(key) <= _MAX_KEY_LENGTH
        if not (is_short and re.fullmatch(_KEY_PATTERN, key)):
            raise InvalidInput(f"{key_message(name)}; got {shown(key)}")
        if not isinstance(value, str):
            raise InvalidInput(f"{name}: {key} must be text, got {shown(value)}")
        if len(value) > max_length:
            raise InvalidInput(f"{name}: {key} has over {max_length} characters")
    return entries


def checked_annotations(given: object) -> dict[str, str]:
    return _entries("annotations", given, MAX_ANNOTATION_LENGTH)


def _checked_labels(given: object) -> dict[str, str]:
    labels = _entries("labels", given, MAX_LABEL_LENGTH)
    for key, value in labels.items():
        if not re.fullmatch(LABEL_PATTERN, value):
            raise InvalidInput(
                f"labels: {key} may have letters and digits, with - _ and . between; got {value!r}"
            )
    return labels


@dataclasses.dataclass(frozen=True, kw_only=True)
class InheritedMetadata:
    labels: Mapping[str, str] = setting("custom", "The operator's own labels take precedence.", {})
    annotations: Mapping[str, str] = setting(
        "custom", "The operator's own annotations take precedence.", {}
    )

    def __post_init__(self) -> None:
        check_settings(self)
        object.__setattr__(self, "labels", _checked_labels(self.labels))
        object.__setattr__(self, "annotations", checked_annotations(self.annotations))
