"""How a setting is declared, checked and spelt.

One declaration serves the Python API, manifests and the generated CRD, so all three accept the
same values and refuse the rest in the same words.
"""

from __future__ import annotations

import dataclasses
import difflib
import enum
import functools
import math
import numbers
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from replaymesh.model.containers import as_mapping, plain_number
from replaymesh.model.errors import InvalidInput, shown

Kind = Literal["integer", "number", "string", "boolean", "custom"]
_Settings = TypeVar("_Settings")


@dataclasses.dataclass(frozen=True)
class Setting:
    """What values one setting takes. Its owner checks a `custom` one."""

    kind: Kind
    description: str
    live: bool = False
    minimum: float | None = None
    maximum: float | None = None
    above_minimum: bool = False
    choices: tuple[str, ...] = ()
    pattern: str | None = None
    max_length: int | None = None

    def checked(self, name: str, value: object) -> Any:
        """Return `value` as a plain Python value, or refuse it."""
        if self.kind != "custom" and type(value) not in (int, float, str, bool):
            value = plain_number(value.value if isinstance(value, enum.Enum) else value)
        if self.kind in ("integer", "number"):
            return self._checked_number(name, value)
        if self.kind == "boolean" and not isinstance(value, bool):
            raise InvalidInput(f"{name} must be true or false, got {shown(value)}")
        if self.kind == "string":
            self._check_text(name, value)
        return value

    def _checked_number(self, name: str, value: Any) -> float:
        noun = "a whole number" if self.kind == "integer" else "a number"
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or value != value or value in (math.inf, -math.inf):
            raise InvalidInput(f"{name} must be {noun}, got {shown(value)}")
        if self.kind == "integer" and value != int(value):
            raise InvalidInput(f"{name} must be {noun}, got {shown(value)}")
        if self.minimum is not None and (
            value <= self.minimum if self.above_minimum else value < self.minimum
        ):
            bound = "above" if self.above_minimum else "at least"
            raise InvalidInput(f"{name} must be {bound} {self.minimum}, got {shown(value)}")
        maximum = sys.float_info.max if self.maximum is None else self.maximum
        if value > maximum:
            raise InvalidInput(f"{name} must be at most {maximum}, got {shown(value)}")
        return int(value) if self.kind == "integer" else float(value)

    def _check_text(self, name: str, value: object) -> None:
        if not isinstance(value, str):
            raise InvalidInput(f"{name} must be text, got {shown(value)}")
        if self.choices and value not in self.choices:
            raise InvalidInput(
                f"{name} must be one of {', '.join(self.choices)}, got {shown(value)}"
            )
        if self.max_length is not None and not 0 < len(value) <= self.max_length:
            raise InvalidInput(f"{name} must have 1 to {self.max_length} characters")
        if self.pattern is not None and not re.fullmatch(self.pattern, value):
            raise InvalidInput(f"{name} must match {self.pattern}, got {shown(value)}")


@dataclasses.dataclass(frozen=True)
class Rule:
    """A condition across settings, in Python and in CEL for the API server."""

    message: str
    holds: Callable[[Any], bool]
    cel: str


def setting(kind: Kind, description: str, default: Any = dataclasses.MISSING, **limits: Any) -> Any:
    """Declare a dataclass field as a setting. With a default of None, it may be left unset."""
    metadata = {"setting": Setting(kind, description, **limits)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@functools.lru_cache(256)
def camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def check_settings(owner: Any) -> None:
    """Check and normalise every setting of a frozen dataclass, in place."""
    for field in dataclasses.fields(owner):
        value = getattr(owner, field.name)
        if value is not None or field.default is not None:
            checked = field.metadata["setting"].checked(camel_case(field.name), value)
            object.__setattr__(owner, field.name, checked)


def check_rules(owner: Any, rules: Iterable[Rule]) -> None:
    for rule in rules:
        if not rule.holds(owner):
            raise InvalidInput(rule.message)


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(map(repr, names[:40]))}"


def keyword_arguments(
    cls: Any, given: object, *, camel: bool | None, partial: bool = False
) -> dict[str, Any]:
    """Turn a mapping of settings into arguments for `cls`, refusing unknown and missing ones.

    With `camel` as None, each name may be spelt either way. If `partial`, none is required.
    """
    if (entries := as_mapping(given)) is None:
        raise InvalidInput(f"expected a mapping of settings, got {shown(given)}")
    fields = {camel_case(f.name) if camel else f.name: f for f in dataclasses.fields(cls)}
    spellings = fields | {camel_case(key): f for key, f in fields.items() if camel is None}
    arguments = {}
    for key, value in entries.items():
        if key not in spellings:
            raise InvalidInput(f"unknown setting {key!r}: {suggestion(key, fields)}")
        if (name := spellings[key].name) in arguments:
            raise InvalidInput(f"{name} is given twice, also as {camel_case(name)}")
        # As in Kubernetes, a null asks for the default.
        if value is not None:
            arguments[name] = value
    for key, field in fields.items():
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and not partial and field.name not in arguments:
            raise InvalidInput(f"{key} is required")
    return arguments


def explains_arguments(cls: type[_Settings]) -> type[_Settings]:
    """Have a dataclass refuse a misspelt or missing setting as a manifest's would be refused."""
    initialise = cls.__init__

    @functools.wraps(initialise)
    def check_first(self: _Settings, **given: Any) -> None:
        initialise(self, **keyword_arguments(cls, given, camel=False))

    cls.__init__ = check_first  # type: ignore[method-assign,assignment]
    return cls
