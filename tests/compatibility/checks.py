"""Comparisons of what `actions.scan` returns, by table."""

import pytest


def assert_same(found, expected, *, order=True, ids=False):
    """The same items, with the same fields, priorities and chances of being drawn."""
    assert found.keys() == expected.keys() and any(expected.values())
    for name in expected:
        ours, theirs = (each[name] if order else sorted(each[name]) for each in (found, expected))
        assert numbers(ours) == numbers(theirs), name
        for item, other in zip(ours, theirs, strict=True):
            place = f"item {item.number} of table {name}"
            assert item.fields == other.fields, place
            assert item.priority == other.priority, place
            assert item.probability == pytest.approx(other.probability, rel=1e-6), place
            assert not ids or item.id == other.id, place


def assert_among(found, expected):
    """Each item found has the fields of the expected one with its number."""
    for name, items in found.items():
        fields = {item.number: item.fields for item in expected[name]}
        assert items, name
        for item in items:
            assert item.fields == fields.get(item.number), f"item {item.number} of table {name}"


def assert_covers(found, expected):
    """Nested dicts and lists that are equal, but for keys that `found` has gained."""
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys()
        for key, value in expected.items():
            assert_covers(found[key], value)
    elif isinstance(expected, list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_covers(ours, theirs)
    else:
        assert found == expected


def numbers(items, shard=None):
    return [item.number for item in items if shard in (None, item.shard)]
