"""Where a field is in a step, and the dotted names by which settings and `fields=` refer to it."""

from __future__ import annotations

import functools
import numbers
import re
from collections.abc import Mapping

#: Dict keys and tuple positions, from the step down to a field. An integer key is its digits.
Path = tuple[str | int, ...]
#: By the path of each named tuple: the names of its positions.
TupleNames = Mapping[Path, tuple[str, ...]]

#: No key contains it, since it is not valid Unicode. A dot may be part of a key.
_SEPARATOR = "\ud800"


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def dotted_key(key: object) -> str | None:
    """The name for text, an integer key, or a TensorDict's tuple of keys. Otherwise None."""
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, bool) or not isinstance(part, str | numbers.Integral):
            return None
        parts.append(part if isinstance(part, str) else str(int(part)))
    return ".".join(parts)


def with_names(path: Path, names: TupleNames) -> Path:
    """The path as the user wrote it, with a name for each position in a named tuple."""
    if not names:
        return path
    return tuple(
        names[path[:depth]][key] if isinstance(key, int) and path[:depth] in names else key
        for depth, key in enumerate(path)
    )


def prefixes(path: Path, names: TupleNames) -> list[str]:
    """Every dotted name of the path and of its parents, the shortest first."""
    spellings = dict.fromkeys([path, with_names(path, names)])
    return [dotted(each[:depth]) for depth in range(1, len(path) + 1) for each in spellings]


def twin_of(path: Path, pattern: str) -> Path | None:
    """For a path that the `next` pattern covers, such as `next_obs.image`: `obs.image`."""
    match = _compiled(pattern).fullmatch(_SEPARATOR.join(map(str, path)))
    if match is None:
        return None
    name, rest = match.groups("")
    keys, unchanged = (name + rest).split(_SEPARATOR), rest.count(_SEPARATOR)
    return (*keys[: len(keys) - unchanged], *path[len(path) - unchanged :])


@functools.lru_cache(256)
def _compiled(pattern: str) -> re.Pattern[str]:
    dot = f"[.{_SEPARATOR}]"
    before, after = (dot.join(map(re.escape, part.split("."))) for part in pattern.split("*"))
    return re.compile(f"{before}(.*?){after}({dot}.*)?", re.DOTALL)
