"""Which flags end a table's episodes. cpp/store/episode_ends.cpp applies this to each step."""

from __future__ import annotations

import math

from replaymesh.model import _store
from replaymesh.model.marks import Marks
from replaymesh.model.paths import Path
from replaymesh.model.roles import END_FLAGS, Element, Roles, is_number
from replaymesh.model.schema import FieldSpec

#: RLlib's and JaxMARL's key for the flag of the whole environment, among those of its agents.
_ALL_AGENTS = ("__all__",)

#: Its three flags, and which of them it shares with all other agents.
_Agent = tuple[list[Element | None], list[bool]]


def flag_fields(roles: Roles) -> dict[str, list[FieldSpec]]:
    """The fields that a writer reads, by role."""
    if roles.schema.end_rule == 1:
        return {role: [roles.computed[role]] for role in END_FLAGS if role in roles.computed}
    numbers = {
        role: [f for f in roles.under(role) if is_number(f) and f.bytes] for role in END_FLAGS
    }
    flags = {role: fields for role, fields in numbers.items() if fields}
    always = {role for role, fields in flags.items() if not any(f.optional for f in fields)}
    if {"terminated", "truncated"} <= always and "done" not in roles.computed:
        flags.pop("done", None)
    return flags


def end_rules(roles: Roles, marks: Marks) -> _store.EndRules:
    own: dict[tuple[Path, int], dict[str, Element]] = {}
    shared: dict[str, Element] = {}
    for role, fields in marks.flags.items():
        for field in fields:
            place = roles.place_under(role, field)
            for element in roles.elements([field]):
                if place == () and math.prod(field.shape) == 1:
                    shared[role] = element
                else:
                    own.setdefault((place, element[1]), {})[role] = element

    def agent(flags: dict[str, Element]) -> _Agent:
        are_shared = [role in shared and bool(flags) for role in END_FLAGS]
        return [(shared | flags).get(role) for role in END_FLAGS], are_shared

    whole = own.pop((_ALL_AGENTS, 0), None)
    agents = [agent(flags) for flags in own.values()]
    if not agents and (whole or "done" in shared):
        agents, whole = [agent(whole or {})], None
    return _store.EndRules(
        agents=agents,
        whole=agent(whole) if whole else None,
        done_ends_all="done" in roles.computed,
        marks=marks.for_store(),
        continuous_cell=marks.continuous_cell,
    )
