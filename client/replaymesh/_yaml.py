"""YAML as kubectl reads it, which is neither YAML 1.1 nor 1.2.

PyYAML finds the structure. What a bare word means follows kubectl's go-yaml: y and n are booleans,
1e6 and 0o17 are numbers, 1:30 and 2024-01-01 are text, and keys become text as in JSON.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from replaymesh.model.errors import InvalidInput

#: Counted with aliases expanded, so that a small file cannot stand for a huge one.
MAX_NODES = 1_000_000

#: The keys and positions that lead to a value.
Place = tuple[str | int, ...]

_BARE, _TAG = "bare", "tag:yaml.org,2002:"
_RESOLVED_TAGS = (_BARE, *(_TAG + name for name in ("bool", "int", "float", "null")))
_BOOLEAN_WORDS = {
    spelling: value
    for value, words in ((True, ("y", "yes", "on", "true")), (False, ("n", "no", "off", "false")))
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_NULL_WORDS = ("", "~", "null", "Null", "NULL")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,22}")
_INTEGER = re.compile(r"(?i)[-+]?(0x[0-9a-f]{1,16}|0o[0-7]{1,22}|0b[01]{1,64}|0|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
#: Where YAML needs a plain space, as text from a web page may lack it.
_ODD_SPACE = re.compile(r"(?m)(?:^ *-?|:)([^\S \t\r\n])")
#: kubectl cuts a file at lines of --- before it parses the parts.
_BAD_SEPARATORS = {
    r"(?m)^---[ \t]+[^\s#]": "kubectl takes only a comment after ---: start a new line",
    r"(?m)^%(YAML|TAG) ": "kubectl takes no % directive: remove it",
    r"\r---": "kubectl does not see a --- after a lone CR: save the file with LF line ends",
}


class _Loader(yaml.SafeLoader):
    """Tags each bare word as such, and takes a tab for a space except where it indents."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._spaced = re.sub(r"(?m)(^---|[^\s-]).*", lambda m: m[0].replace("\t", " "), text)

    def peek(self, index: int = 0) -> str:
        found: str = super().peek(index)
        if found == "\t":
            return " " if self.flow_level else self._spaced[self.index + index]
        return found

    def resolve(self, kind: type[Node], value: Any, implicit: Any) -> Any:
        is_bare = kind is ScalarNode and implicit[0]
        return _BARE if is_bare else super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


class YamlFile:
    def __init__(self, text: str) -> None:
        self._text = text
        #: Where kubectl would fail, or read something else than `value` gives. Each has its cure.
        self.differences: list[str] = []
        #: What kubectl reads the same way, but is seldom meant.
        self.doubts: list[str] = []
        try:
            self._roots: list[Node] = list(yaml.compose_all(text, _Loader))
        except yaml.YAMLError as error:
            raise InvalidInput(self._explain(error)) from None
        except (ValueError, OverflowError) as error:  # as for an escape beyond Unicode
            raise InvalidInput(f"not valid YAML: {error}") from None
        for root in self._roots:
            _check_nodes(root)
        for pattern, about in _BAD_SEPARATORS.items():
            if found := re.search(pattern, text):
                self.differences.append(f"line {self._line_at(found.end() - 1)}: {about}")

    def _line_at(self, index: int) -> int:
        return len(self._text[: index + 1].splitlines())

    def _explain(self, error: yaml.YAMLError) -> str:
        if isinstance(error, yaml.reader.ReaderError):
            return (
                f"line {self._line_at(error.position)} has the character {chr(error.character)!r},"
                " which YAML does not allow: remove it, or save the file as UTF-8"
            )
        assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None
        mark, cure = error.problem_mark, ""
        lines = self._text.splitlines(keepends=True)[: mark.line + 1]
        line = "".join(lines[mark.line :])
        if "'\\t'" in str(error.problem):
            cure = "; indent with spaces"
        elif "<document start>" in str(error.problem):
            cure = "; put a line of --- between two documents"
        elif "alias" in f"{error.problem}{error.context}":
            cure = '; put a pattern that starts with * in quotes, as in next: "*_next"'
        elif "{{" in line:
            cure = "; if it is a template, render it first"
        elif line.startswith("```"):
            cure = "; remove the Markdown fences"
        elif odd := _ODD_SPACE.search("".join(lines)):  # The parser stumbles only further down.
            cure = f"; replace the {odd[1]!r} in line {self._line_at(odd.end() - 1)} with a space"
        context = ""
        if error.context and (start := error.context_mark) and start.line != mark.line:
            context = f" ({error.context} in line {start.line + 1})"
        return f"line {mark.line + 1} is not valid YAML: {error.problem}{context}{cure}"

    def resources(self) -> Iterator[tuple[str, Node]]:
        """Each document, or each item of a List, with its kind."""
        for root in self._roots:
            if not (root.tag == _BARE and _resolved(root.value) is None):
                yield from self._resources_in(root)

    def _resources_in(self, node: Node) -> Iterator[tuple[str, Node]]:
        entries = self._entries(node) if isinstance(node, MappingNode) else {}
        kind, items = entries.get("kind"), entries.get("items")
        if not isinstance(kind, ScalarNode):
            self.differences.append(
                f"{_line(node)}: kubectl refuses a document that has no kind, and it is left out"
                " here: give it one, or remove the --- above it"
            )
        elif kind.value.endswith("List") and isinstance(items, SequenceNode):
            for item in items.value:
                yield from self._resources_in(item)
        else:
            yield kind.value, node

    def value(self, node: Node, needs_text: Callable[[Place], bool], place: Place = ()) -> Any:
        """As in JSON. Where text is needed, a bare word stays as it was typed."""
        if isinstance(node, MappingNode):
            entries = self._entries(node).items()
            return {key: self.value(each, needs_text, (*place, key)) for key, each in entries}
        if isinstance(node, SequenceNode):
            return [self.value(each, needs_text, (*place, i)) for i, each in enumerate(node.value)]
        value, text = _scalar(node), node.value
        if value is not None and not isinstance(value, str) and needs_text(place):
            self.differences.append(
                f"{_line(node)}: Kubernetes reads {text} as {json.dumps(value)}, and {place[-1]}"
                f' must be text; write "{text}" in quotes'
            )
            return text
        # File modes are meant to be octal.
        is_octal = type(value) is int and _OCTAL.fullmatch(text) and "podTemplate" not in place
        if is_octal and abs(value) > 7:
            self.doubts.append(
                f"{_line(node)}: {text} is octal and means {value}, here and to kubectl: write a"
                " number without leading zeros"
            )
        return value

    def _entries(self, mapping: MappingNode) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in mapping.value:
            if (key.tag, key.value) != (_BARE, "<<"):
                if (name := self._key(key)) in own:
                    raise InvalidInput(f"{_line(key)}: {name!r} is given twice; keep one")
                own[name] = value
                continue
            for source in reversed(value.value) if isinstance(value, SequenceNode) else [value]:
                if not isinstance(source, MappingNode):
                    raise InvalidInput(f"{_line(key)}: << takes a mapping, as in <<: *defaults")
                merged |= (entries := self._entries(source))
                self.differences += [
                    f"{_line(key)}: kubectl lets << replace the {name!r} above it; put << first"
                    for name in own
                    if name in entries
                ]
        return merged | own

    def _key(self, key: Node) -> str:
        if not isinstance(key, ScalarNode):
            raise InvalidInput(
                f"{_line(key)}: a key must be text; if this is a template, render it first"
            )
        value, text = _scalar(key), str(key.value)
        # Go prints a key that is a float with the digits of a float32.
        read = f"{value:.6g}" if isinstance(value, float) else json.dumps(value)
        if not isinstance(value, str) and (read != text or value is None):
            about = f'{_line(key)}: Kubernetes reads the key {text} as {read}; write "{text}"'
            if isinstance(value, bool):
                raise InvalidInput(f"{about} in quotes")
            self.differences.append(f"{about} in quotes")
        if key.tag == _BARE and self._text.startswith((":[", ":{", ":}"), key.end_mark.index):
            self.differences.append(f"{_line(key)}: kubectl needs a space after {text}:")
        return text


def _line(node: Node) -> str:
    return f"line {node.start_mark.line + 1}"


def _check_nodes(root: Node) -> None:
    pending = [root]
    for _ in range(MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if node.tag != _BARE and node.tag not in yaml.SafeLoader.yaml_constructors:
            raise InvalidInput(f"{_line(node)} is not valid YAML: the tag {node.tag!r} is unknown")
        if isinstance(node, SequenceNode):
            pending.extend(node.value)
        elif isinstance(node, MappingNode):
            pending.extend(part for pair in node.value for part in pair)
        if len(pending) > MAX_NODES:
            break
    raise InvalidInput(f"a manifest may have at most {MAX_NODES} values, aliases expanded")


def _scalar(node: Node) -> Any:
    if node.tag == f"{_TAG}binary":
        raise InvalidInput(f"{_line(node)}: write the text itself in place of !!binary")
    return _resolved(node.value) if node.tag in _RESOLVED_TAGS else node.value


def _resolved(word: str) -> Any:
    if word in _NULL_WORDS:
        return None
    if word in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[word]
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    digits = word if word.startswith(("_", "._")) else word.replace("_", "")
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _FLOAT.fullmatch(digits):
        with contextlib.suppress(OverflowError):  # Beyond a float's range it stays text.
            return whole if (whole := int(number := float(digits))) == number else number
    return word
