"""Paths that users hand in. They mean what they would in a shell, or the user is told."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from replaymesh._objects import Url
from replaymesh.model.arrays import describe
from replaymesh.model.errors import InvalidInput
from replaymesh.session.notices import warn

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
#: Legal names that are seldom meant, each with its cure.
_ODD_NAMES = {
    r"^\Z": "is empty, as an unset variable would leave it: write . for the current folder",
    r"^\s|\s\Z": "starts or ends with white space, which is part of the name: strip it",
    r"""^(["']).*\1\Z""": "is in quotes, which are part of the name: remove them",
    r"(^|/)\$(\{|[A-Za-z_])": "has a variable that nothing expands: use os.path.expandvars",
    r"^(s3|gs|az|https?):/[^/]": "is a URL that has lost a /, as in a pathlib.Path: pass a str",
    r"^~": "names no user's home folder, so the ~ is part of the name: write ~/ for your own",
}


def place_to_read(path: object) -> str | Url:
    return _url_in(path) or path_to_read(path)


def place_to_write(path: object) -> str | Url:
    return _url_in(path) or path_to_write(path)


def _url_in(path: object) -> Url | None:
    text = _decoded(path)
    if _is_url(text):
        return Url.parse(text)
    if _URL.match(text):
        folder = text.partition("/")[0]
        warn(f"{folder}// is taken to mean the folder {os.path.abspath(folder)}: rename that")
    return None


def _is_url(text: str) -> bool:
    """Release 0.1.0 took `s3:` for a folder's name, so what it stored there is still found."""
    return bool(_URL.match(text)) and not os.path.isdir(text.partition("/")[0])


def path_to_read(path: object) -> str:
    text = _expanded(_text(path), os.path.exists)
    if not os.path.lexists(text) and (oddity := _oddity(text)):
        raise InvalidInput(f"there is no such file: the path {text!r} {oddity}")
    return text


def path_to_write(path: object) -> str:
    def was_meant(literal: str) -> bool:
        folder = os.path.dirname(literal)
        has_no_other_place = os.path.isdir(folder) and not os.path.isdir(os.path.expanduser(folder))
        return os.path.isfile(literal) or has_no_other_place

    return _warn_if_odd(_expanded(_text(path), was_meant))


def data_path(path: object) -> str:
    """The absolute path of a folder that may hold data already."""
    text = _warn_if_odd(_expanded(_text(path), lambda p: os.path.isdir(p) and bool(os.listdir(p))))
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def _text(path: object) -> str:
    if _is_url(text := _decoded(path)):
        raise InvalidInput(f"{text!r} is a URL: give a path on this machine")
    return text


def _decoded(path: object) -> str:
    try:
        if b"\0" not in os.fsencode(path):  # type: ignore[arg-type]  # it checks the type
            return os.fsdecode(path)  # type: ignore[arg-type]
    except (TypeError, UnicodeError):
        pass
    raise InvalidInput(f"expected a path, got {describe(path)}")


def _expanded(text: str, was_meant: Callable[[str], bool]) -> str:
    """Release 0.1.0 took ~ for a folder's name, so what it stored there is still found."""
    expanded = os.path.expanduser(text)
    if expanded == text or not was_meant(text):
        return expanded
    literal = os.path.abspath(text)
    warn(
        f"{text} is taken to mean {literal}, as a folder that is really named"
        f" {text.partition('/')[0]} has it, and not {expanded}: move it there, or give a full path"
    )
    return literal


def _oddity(text: str) -> str | None:
    return next((about for odd, about in _ODD_NAMES.items() if re.search(odd, text)), None)


def _warn_if_odd(text: str) -> str:
    if oddity := _oddity(text):
        warn(f"the path {text!r} {oddity}")
    return text
