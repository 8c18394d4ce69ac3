"""Fields that look as if they had a role and have none, and what the user is told of them."""

from __future__ import annotations

import dataclasses
import math
import re

from replaymesh.model import _store
from replaymesh.model.inference import declared
from replaymesh.model.roles import END_FLAGS, Roles, is_number
from replaymesh.model.schema import FieldSpec
from replaymesh.model.settings.table import needs_episode_ends, spans_steps

#: A larger field is an image or the like, whatever its name.
_MAX_AGENTS = 4096

_LEAD = "(is|was|has|next|real|true|original|env|episode|ep|traj|trajectory)*"
_TAIL = "s?(flag|float|bool|mask|signal|buf)?s?"
#: What a name means, in lower case and without `_`: the role that would suit it, or its kind.
_MEANINGS = {
    "terminated": f"{_LEAD}(terminal|terminated?|termination|absorbing|donenomax){_TAIL}",
    "truncated": f"{_LEAD}(trunc(ated?|ation)?|timeout|timedout|timelimit(reached)?){_TAIL}",
    "done": f"{_LEAD}(done|ended|finished|laststep|finalstep|gameover|endofepisode){_TAIL}"
    "|is(last|final|end)|(episode|ep|traj|trajectory)(end|over|boundary)s?|resetbuf",
    "mask": "(next|done|terminal|bootstrap)?masks?|(not|non)(done|terminal|terminated|last)s?"
    "|(next|p)?(discount|continue|cont)s?",
    "first": "is(first|init|start)|(is)?(episode|ep)(start|begin)s?|newepisode|firststep",
    "index": "steptype|frameindex|stepcount|stepinepisode|episodestep",
    "id": "(episode|eps|ep|traj|trajectory|env)(id|index|idx|number|num)s?|episode",
}
#: These have other uses as numbers, so only a bool at the top of a step counts.
_MEANINGS_OF_BOOLS = {
    "terminated": "terms?|dw",
    "done": "d|ends?|lasts?|final|over|eoe",
    "first": "firsts?|starts?|resets?",
}
_KINDS = {"first": "first_step", "index": "first_step", "id": "episode_id"}
_LOOKS_LIKE_NEXT = re.compile(r"(.*[_/])?next([_/].*)?|(obs|state)(2|_tp1|_prime)")
_BY_CALL = "or call end_episode() after each episode's last step"


@dataclasses.dataclass
class _Mark:
    """Fields of one name, one for each agent or just one."""

    meaning: str
    #: The dotted path, up to the name.
    path: str
    depth: int
    fields: list[FieldSpec]


class Marks:
    def __init__(
        self, roles: Roles, flags: dict[str, list[FieldSpec]], paired: list[tuple[FieldSpec, int]]
    ) -> None:
        """`flags` are the fields that do end episodes. `paired` has each `next_<x>` that shares a
        cell with its `<x>`, and that cell."""
        self._roles, self._table, self._schema = roles, roles.table, roles.schema
        self.flags = flags
        self._has_both_flags = {"terminated", "truncated"} <= flags.keys()
        self._marks = self._find() if needs_episode_ends(self._table) else []
        self._marked = {field for mark in self._marks for field in mark.fields}
        self._continuous, self.continuous_cell = self._largest_continuous(paired)

    def _find(self) -> list[_Mark]:
        marks: dict[tuple[str, int], _Mark] = {}
        # A step with both other flags does not read `done`.
        always_read = ["terminated", "truncated"] if self._has_both_flags else self.flags
        for field in self._schema.fields:
            is_read = self._roles.has_role(field, *always_read)
            if is_read or not is_number(field) or not 0 < math.prod(field.shape) <= _MAX_AGENTS:
                continue
            keys = self._schema.name_of(field.path).split(".")
            for depth in reversed(range(len(keys))):
                name = re.sub(r"[^a-z0-9]", "", keys[depth].rpartition("/")[2].lower())
                if meaning := _meaning_of(name, field, keys[:depth], depth == len(keys) - 1):
                    mark = _Mark(meaning, ".".join(keys[: depth + 1]), depth, [])
                    marks.setdefault((name, depth), mark).fields.append(field)
                    break
        # The first that is set is named, so flags come before the others. A stream keeps one id.
        ordered = sorted(marks.values(), key=lambda mark: list(_MEANINGS).index(mark.meaning))
        ids = [mark for mark in ordered if mark.meaning == "id"]
        others = [mark for mark in ordered if mark.meaning != "id"]
        if self._has_both_flags:  # then a plain `mask` is more likely that of a loss
            others = [mark for mark in others if mark.path != "mask"]
        return others + ids[:1]

    def _is_first_by_default(self, field: FieldSpec) -> bool:
        """Whether an item of several steps shows the first one's, and nobody has said so."""
        given = declared(self._table, field.path, self._schema.tuple_names()).n_step
        is_first = self._roles.n_step[field.path] == "first" and given is None
        return is_first and (self._table.n_step or 1) > 1

    def for_store(self) -> list[_store.EndMark]:
        bootstraps = bool(self._table.n_step) or self._table.td_lambda is not None
        has_only_done = bootstraps and "terminated" not in self.flags
        return [
            _store.EndMark(
                kind=_KINDS.get(mark.meaning, "last_step"),
                is_inverted=mark.meaning in ("mask", "index"),
                doubts_set_if_terminated=bootstraps and mark.meaning == "truncated",
                doubts_unset_if_terminated=has_only_done and mark.meaning in ("terminated", "mask"),
                doubts_set_if_truncated=bootstraps and mark.meaning == "terminated",
                is_stale_if_set=mark.meaning == "mask"
                and self._is_first_by_default(mark.fields[0]),
                elements=self._roles.elements(mark.fields),
            )
            for mark in self._marks
        ]

    def _largest_continuous(self, paired: list[tuple[FieldSpec, int]]) -> tuple[str, int | None]:
        """The field that is most likely the observation, if a jump in it would suggest an end."""
        values = [value.path for value in self._roles.under("value")]
        # An agent that has left has no observation, and a value changes with the policy.
        candidates = [
            (field.bytes, self._schema.name_of(field.path), cell)
            for field, cell in paired
            if not (field.optional or field in self._marked or self._roles.twin(field) in values)
        ]
        matters = spans_steps(self._table) and needs_episode_ends(self._table)
        # A program that gives both flags has a way to mark every end.
        if self._has_both_flags or not matters or not candidates:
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
        if doubt == "other_end":
            return (
                f"field {mark.path!r} and the flags that {table} reads disagree on whether an"
                " episode terminated or reached a time limit, so its returns may be bootstrapped"
                f" wrongly. {self._cure_for_other_end(mark)}"
            )
        edge = "start" if mark.meaning in _KINDS else "end"
        return (
            f"field {mark.path!r} marks the {edge} of an episode, but {table} sees no end there, so"
            f" its items run across it. {self._cure_for_unseen_end(mark)}"
        )

    def _cure_for_other_end(self, mark: _Mark) -> str:
        if mark.meaning == "mask":
            return f"Add a flag terminated, which is true only where {mark.path!r} is 0"
        if mark.meaning == "truncated" and "terminated" in self.flags:
            return "At a time limit, set truncated and not terminated, or name such flags in roles"
        return f"Give the table {self._roles_for(mark)}"

    def _cure_for_unseen_end(self, mark: _Mark) -> str:
        if self._schema.end_rule == 1 and self._roles.has_role(mark.fields[0], *END_FLAGS):
            return (
                "Release 0.1.0 set this table's fields, and the table keeps that release's meaning"
                f" of them. Write to a new table, which reads this field with no roles, {_BY_CALL}"
            )
        if self._has_both_flags and mark.meaning not in ("terminated", "truncated"):
            return (
                "A step that has both terminated and truncated goes by those alone. Set one of"
                f" them, name other flags as those in roles, {_BY_CALL}"
            )
        if mark.meaning not in END_FLAGS:
            return f"Add the flags terminated and truncated, or name your own in roles, {_BY_CALL}"
        return f"Give the table {self._roles_for(mark)}, {_BY_CALL}"

    def _roles_for(self, mark: _Mark) -> str:
        """The setting that would also read this flag, and those beside it."""
        beside = [each for each in self._marks if each.depth == mark.depth]
        paths = {each.meaning: each.path for each in [*beside, mark] if each.meaning in END_FLAGS}
        if {"terminated", "truncated"} <= paths.keys() and mark.meaning != "done":
            paths.pop("done", None)
        roles = (self._table.roles or {}) | paths
        written = (
            f"{role}: " + (f'"{path}"' if "*" in path else path) for role, path in roles.items()
        )
        return f"roles: {{{', '.join(written)}}}"

    def explain_unseen_next(self) -> str | None:
        """If a field is named like the following step's, and items do not treat it so."""
        table, computed = f"table {self._table.name!r}", self._roles.computed
        lacks_next_value = "value" in computed and "next_value" not in computed
        value = self._schema.name_of(computed["value"].path) if lacks_next_value else ""
        for field in self._schema.fields:
            name = self._schema.name_of(field.path)
            if field in self._marked or not _LOOKS_LIKE_NEXT.fullmatch(name.partition(".")[0]):
                continue
            if lacks_next_value and re.search(f"value|{re.escape(value)}", name):
                return (
                    f"field {name!r} looks like the following step's value, but tdLambda in {table}"
                    f" does not read it. Name it so that the next pattern of roles gives {value!r}"
                )
            if self._is_first_by_default(field):
                return (
                    f"field {name!r} looks like the following step's, but the n-step items of"
                    f" {table} show their first step's. Have the next pattern of roles cover it, or"
                    " declare it under fields with nStep: last, or first"
                )
        return None


def _meaning_of(name: str, field: FieldSpec, parents: list[str], is_leaf: bool) -> str | None:
    is_at_top = is_leaf and parents in ([], ["next"])
    tables = [_MEANINGS, _MEANINGS_OF_BOOLS] if field.dtype == "bool" and is_at_top else [_MEANINGS]
    found = (key for table in tables for key, names in table.items() if re.fullmatch(names, name))
    meaning = next(found, None)
    if meaning is None or meaning in END_FLAGS:
        return meaning
    is_suited = is_at_top if meaning == "mask" else meaning == "first" or "int" in field.dtype
    return meaning if is_suited and is_leaf and math.prod(field.shape) == 1 else None
