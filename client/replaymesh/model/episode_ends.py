"""What ends a table's episodes, and which other fields look as if they should.

cpp/store/episode_ends.cpp applies these rules to each step.
"""

from __future__ import annotations

import dataclasses
import math
import re

from replaymesh.model import _store
from replaymesh.model.inference import declared
from replaymesh.model.paths import Path
from replaymesh.model.roles import END_FLAGS, Roles, is_number
from replaymesh.model.schema import FieldSpec
from replaymesh.model.settings.table import needs_episode_ends, spans_steps

#: A column, and the index of one number in its value.
_Element = tuple[int, int]

#: RLlib's and JaxMARL's key for the flag of the whole environment, among those of its agents.
_ALL_AGENTS = "__all__"
_MAX_AGENTS = 4096

_LEAD = "(is|was|has|next|real|true|original|env|episode|ep|traj|trajectory)*"
_TAIL = "s?(flag|float|mask|signal|buf)?s?"
#: What a name means, in lower case and without `_`: the role that would suit it, or its kind.
_MEANINGS = {
    "terminated": f"{_LEAD}(terminal|terminated?|termination|absorbing){_TAIL}",
    "truncated": f"{_LEAD}(trunc(ated?|ation)?|timeout|timedout|timelimit(reached)?){_TAIL}",
    "done": f"{_LEAD}(done|ended|finished|laststep|finalstep|gameover|endofepisode){_TAIL}"
    "|is(last|final|end)|(episode|ep|traj|trajectory)(end|over|boundary)s?|resetbuf",
    "mask": "(next|done|terminal|bootstrap)?masks?|(not|non)(done|terminal|terminated|last)s?"
    "|(next|p)?(discount|continue|cont)s?",
    "first": "is(first|init|start)|(is)?(episode|ep)(start|begin)s?|newepisode|firststep",
    "index": "steptype|frameindex|stepcount|stepinepisode|episodestep",
    "id": "(episode|eps|ep|traj|trajectory|env)(id|index|idx|number|num)s?|episode",
}
#: These have other uses as numbers, so only a bool counts.
_MEANINGS_OF_BOOLS = {
    "terminated": "terms?",
    "done": "d|ends?|lasts?|final|over|eoe",
    "first": "firsts?|starts?|resets?",
}
_KINDS = {"first": ("first_step", 1), "index": ("first_step", 0), "id": ("episode_id", 0)}
_LOOKS_LIKE_NEXT = re.compile(r"(^|[._/])next([._/]|$)|(^|[._/])(obs|state)(2|_tp1|_prime)($|\.)")


@dataclasses.dataclass
class _Mark:
    """Fields of one name, one for each agent or just one, that no role reads."""

    meaning: str
    #: The dotted path, up to the name.
    path: str
    depth: int
    fields: list[FieldSpec]


class EpisodeEnds:
    def __init__(self, roles: Roles, paired: list[tuple[FieldSpec, int]]) -> None:
        """`paired` has the `next_<x>` fields that share a cell with `<x>`, and those cells."""
        self._roles, self._table, self._schema = roles, roles.table, roles.schema
        self._columns = {field.path: number for number, field in enumerate(self._schema.fields)}
        self._flags = self._flag_fields()
        self._marks = self._find_marks() if needs_episode_ends(self._table) else []
        self._continuous, cell = self._largest_continuous(paired)
        marks = [(*self._kind_of(mark), self._elements(mark.fields)) for mark in self._marks]
        self.store = _store.EndRules(self._agents(), "done" in roles.computed, marks, cell)

    # --- The flags that count ---

    def _flag_fields(self) -> dict[str, list[FieldSpec]]:
        roles = self._roles
        if self._schema.end_rule == 1:
            return {role: [roles.computed[role]] for role in END_FLAGS if role in roles.computed}
        flags = {}
        for role in END_FLAGS:
            fields = [f for f in roles.under(role) if is_number(f) and f.bytes]
            whole = [f for f in fields if roles.place_under(role, f) == (_ALL_AGENTS,)]
            if fields:
                flags[role] = whole or fields
        always = [role for role, fields in flags.items() if not any(f.optional for f in fields)]
        if {"terminated", "truncated"} <= set(always) and "done" not in roles.computed:
            flags.pop("done", None)
        return flags

    def _agents(self) -> list[tuple[list[_Element | None], list[bool]]]:
        """For each: its three flags, and which of them it shares with all the others."""
        computed = self._roles.computed
        if "done" not in self._flags and all(role in computed for role in self._flags):
            return []
        own: dict[tuple[Path, int], dict[str, _Element]] = {}
        shared: dict[str, _Element] = {}
        for role, fields in self._flags.items():
            for field in fields:
                place = self._roles.place_under(role, field)
                for element in self._elements([field]):
                    if place in ((), (_ALL_AGENTS,)) and math.prod(field.shape) == 1:
                        shared[role] = element
                    else:
                        own.setdefault((place, element[1]), {})[role] = element
        if not own:
            return [([shared.get(role) for role in END_FLAGS], [False] * 3)]
        are_shared = [role in shared for role in END_FLAGS]
        return [([(shared | each).get(r) for r in END_FLAGS], are_shared) for each in own.values()]

    def _elements(self, fields: list[FieldSpec]) -> list[_Element]:
        return [(self._columns[f.path], n) for f in fields for n in range(math.prod(f.shape))]

    # --- Those that only look like them ---

    def _find_marks(self) -> list[_Mark]:
        marks: dict[tuple[str, int], _Mark] = {}
        # A step with both other flags does not read `done`.
        has_both = {"terminated", "truncated"} <= self._flags.keys()
        always_read = ["terminated", "truncated"] if has_both else self._flags
        for field in self._schema.fields:
            is_read = self._roles.has_role(field, *always_read)
            if is_read or not is_number(field) or not 0 < math.prod(field.shape) <= _MAX_AGENTS:
                continue
            keys = self._schema.name_of(field.path).split(".")
            for depth in reversed(range(len(keys))):
                name = re.sub(r"[^a-z0-9]", "", keys[depth].rpartition("/")[2].lower())
                if meaning := _meaning_of(name, field, is_leaf=depth == len(keys) - 1):
                    mark = _Mark(meaning, ".".join(keys[: depth + 1]), depth, [])
                    marks.setdefault((name, depth), mark).fields.append(field)
                    break
        # The first that is set is named, so flags come before the others. A stream keeps one id.
        ordered = sorted(marks.values(), key=lambda mark: list(_MEANINGS).index(mark.meaning))
        ids = [mark for mark in ordered if mark.meaning == "id"]
        return [mark for mark in ordered if mark.meaning != "id"] + ids[:1]

    def _marked_fields(self) -> set[FieldSpec]:
        return {field for mark in self._marks for field in mark.fields}

    def _kind_of(self, mark: _Mark) -> tuple[str, float]:
        table = self._table
        if mark.meaning == "mask":
            path = mark.fields[0].path
            is_decided = declared(table, path, self._schema.tuple_names()).n_step is not None
            is_stale = (table.n_step or 1) > 1 and self._roles.n_step[path] == "first"
            return "mask" if is_stale and not is_decided else "last_step", 0
        bootstraps = table.n_step or table.td_lambda is not None
        if mark.meaning == "truncated" and bootstraps and "truncated" not in self._flags:
            return "time_limit", 1
        return _KINDS.get(mark.meaning, ("last_step", 1))

    def _largest_continuous(self, paired: list[tuple[FieldSpec, int]]) -> tuple[str, int | None]:
        """The field that is most likely the observation, if a jump in it would suggest an end."""
        # A program that gives both flags has a way to mark every end.
        if {"terminated", "truncated"} <= self._flags.keys():
            return "", None
        marked = self._marked_fields()
        # An agent that has left has no observation, and a value changes with the policy.
        candidates = [
            (field.bytes, self._schema.name_of(field.path), cell)
            for field, cell in paired
            if not field.optional and field not in marked
            if self._roles.twin(field) not in [value.path for value in self._roles.under("value")]
        ]
        if not candidates or not (spans_steps(self._table) and needs_episode_ends(self._table)):
            return "", None
        return max(candidates)[1:]

    # --- What the user is told ---

    def explain(self, doubt: str, number: int) -> str:
        """The cause and the cure of one of the write queue's doubts."""
        table = f"table {self._table.name!r}"
        if doubt == "jump":
            return (
                f"a step of {table} does not start from the {self._continuous!r} of the step before"
                " it, in what the table takes for one episode, so items mix the two. If an episode"
                " ended there, set terminated or truncated, name your flags in roles, or call"
                " end_episode(). If the steps are from several environments, use"
                " buffer.writer(num_envs=...), or a writer for each"
            )
        mark = self._marks[number]
        if doubt == "stale_mask":
            return (
                f"field {mark.path!r} is 0 where an episode ends, but the n-step items of {table}"
                " show their first step's. Declare it under fields with nStep: last, or with"
                " nStep: first if that is meant"
            )
        if doubt == "time_limit":
            return (
                f"field {mark.path!r} marks a time limit, but {table} counts that end as a"
                f" termination and bootstraps nothing. Give the table {self._roles_for(mark)}"
            )
        return (
            f"field {mark.path!r} marks the {'start' if mark.meaning in _KINDS else 'end'} of an"
            f" episode, but {table} sees no end there, so its items run across it."
            f" {self._cure(mark)}"
        )

    def _cure(self, mark: _Mark) -> str:
        by_call = "or call end_episode() after each episode's last step"
        if mark.meaning not in END_FLAGS:
            return f"Add the flags terminated and truncated, or name your own in roles, {by_call}"
        if self._schema.end_rule == 1 and self._roles.has_role(mark.fields[0], *END_FLAGS):
            return (
                "Release 0.1.0 set this table's fields, and the table keeps that release's meaning"
                f" of them. Write to a new table, which reads this field with no roles, {by_call}"
            )
        if self._roles.has_role(mark.fields[0], "done"):
            return (
                "A step that has both terminated and truncated goes by those alone. Set one of"
                f" them, name other flags in roles, {by_call}"
            )
        return f"Give the table {self._roles_for(mark)}, {by_call}"

    def _roles_for(self, mark: _Mark) -> str:
        """The setting that would read this flag, and those beside it."""
        beside = [each for each in self._marks if each.depth == mark.depth]
        paths = {each.meaning: each.path for each in [*beside, mark] if each.meaning in END_FLAGS}
        if {"terminated", "truncated"} <= paths.keys() and mark.meaning != "done":
            paths.pop("done", None)
        return f"roles: {{{', '.join(f'{role}: {path}' for role, path in paths.items())}}}"

    def explain_unseen_next(self) -> str | None:
        """If a field is named like the following step's, and n-step items do not treat it so."""
        names, marked = self._schema.tuple_names(), self._marked_fields()
        for field in self._schema.fields if (self._table.n_step or 1) > 1 else ():
            name = self._schema.name_of(field.path)
            is_undecided = declared(self._table, field.path, names).n_step is None
            is_first = self._roles.n_step[field.path] == "first"
            if is_first and is_undecided and field not in marked and _LOOKS_LIKE_NEXT.search(name):
                return (
                    f"field {name!r} looks like the following step's, but the n-step items of table"
                    f" {self._table.name!r} show their first step's. Have the next pattern of roles"
                    " cover it, or declare it under fields with nStep: last, or first"
                )
        return None


def _meaning_of(name: str, field: FieldSpec, is_leaf: bool) -> str | None:
    tables = [_MEANINGS, _MEANINGS_OF_BOOLS] if field.dtype == "bool" and is_leaf else [_MEANINGS]
    found = (key for table in tables for key, names in table.items() if re.fullmatch(names, name))
    meaning = next(found, None)
    if meaning is None or meaning in END_FLAGS:
        return meaning
    is_suited = meaning not in ("index", "id") or "int" in field.dtype
    return meaning if is_suited and is_leaf and math.prod(field.shape) == 1 else None
