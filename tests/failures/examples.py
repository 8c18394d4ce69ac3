"""One well-formed request of every kind, made from the kinds' own definitions."""

import typing

import msgspec

from replaymesh.protocol import messages as m

_TEXTS = {"table": "replay", "topic": "policy", "origin": "writer"}


def _value(field):
    if field.name in _TEXTS:
        return _TEXTS[field.name]
    if not field.required:
        return field.default
    kind = field.type
    while arguments := typing.get_args(kind):
        kind = arguments[0]
    return {int: 1, float: 0.0, bool: False, bytes: b"", str: "{}"}[kind]


def every_request():
    return [kind(*map(_value, msgspec.structs.fields(kind))) for kind in typing.get_args(m.Request)]
