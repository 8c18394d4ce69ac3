"""Reads a ReplayBuffer from a YAML file, so that it means here what it means to kubectl."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from replaymesh._paths import path_to_read
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.declaration import suggestion
from replaymesh.model.settings.resource import BufferSpec, spec_from_manifest

GROUP = "replaymesh.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ReplayBuffer"
#: The name is also a Service's, and a StatefulSet's, which gets no pods if it is longer.
MAX_NAME_LENGTH = 52
NAME_PATTERN = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
NAME_MESSAGE = (
    f"metadata.name must have at most {MAX_NAME_LENGTH} lower-case letters, digits and hyphens,"
    " start with a letter and not end with a hyphen"
)
MAX_FILE_BYTES = 8 * 2**20
#: Counted with aliases expanded, so that a small file cannot stand for a huge one.
MAX_NODES = 1_000_000
_KEYS = ("apiVersion", "kind", "metadata", "spec", "status")
_BOOLEAN_WORDS = re.compile(r"[yYnN]|[yY]es|YES|[nN]o|NO|[oO]n|ON|[oO]ff|OFF")


@dataclasses.dataclass(frozen=True)
class Manifest:
    name: str
    spec: BufferSpec
    #: Whether `spec.shards` is written in the file, rather than the default.
    has_shards: bool = False


def read_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read the one ReplayBuffer in a file. Documents of other kinds are passed over."""
    path = path_to_read(path)
    try:
        return _manifest(_only_buffer(_documents(_read_text(path))))
    except InvalidInput as error:
        raise InvalidInput(f"{os.fspath(path)}: {error}") from None
    except RecursionError:
        raise InvalidInput(f"{os.fspath(path)}: its values are nested too deeply") from None


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInput(f"a manifest may have at most {MAX_FILE_BYTES // 2**20} MiB")
    # Windows PowerShell redirects output as UTF-16.
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    try:
        # Files that were joined together carry a byte order mark at the start of each.
        return re.sub("(?m)^\ufeff", "", content.decode(encoding))
    except UnicodeDecodeError as error:
        raise InvalidInput(f"byte {error.start} is not text: save the file as UTF-8") from None


def _documents(text: str) -> list[Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads 1e6 as a number, as Kubernetes does."""

    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float",
        re.compile(r"[-+]?([0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)[eE][-+]?[0-9]+$"),
        list("-+0123456789."),
    )
    if _is_json(text):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; PyYAML takes none.
    try:
        for node in yaml.compose_all(text, Loader):
            _check_nodes(node)
        return list(yaml.load_all(text, Loader))
    except InvalidInput:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cure = "; indent with spaces" if "'\\t'" in str(error.problem) else ""
        raise InvalidInput(f"line {line} is not valid YAML: {error.problem}{cure}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidInput(f"not valid YAML: {error}") from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _check_nodes(root: Any) -> None:
    """Refuse what would be misread in silence, here or by kubectl."""
    pending = [root]
    for _ in range(MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if node.id == "sequence":
            pending.extend(node.value)
        elif node.id == "mapping":
            _check_keys(node)
            pending.extend(part for pair in node.value for part in pair)
        if len(pending) > MAX_NODES:
            break
    raise InvalidInput(f"a manifest may have at most {MAX_NODES} values, aliases expanded")


def _check_keys(mapping: Any) -> None:
    seen = set()
    for key, _ in mapping.value:
        if key.id != "scalar":
            continue
        where = f"line {key.start_mark.line + 1}"
        if key.value in seen:
            raise InvalidInput(f"{where}: {key.value!r} is given twice; keep one")
        seen.add(key.value)
        if key.style is None and _BOOLEAN_WORDS.fullmatch(key.value):
            raise InvalidInput(
                f"{where}: Kubernetes reads the key {key.value} as true or false;"
                f' write "{key.value}" in quotes'
            )


def _resources(documents: list[Any]) -> Iterator[dict[Any, Any]]:
    for document in documents:
        if isinstance(document, dict):
            if document.get("kind") == "List" and isinstance(document.get("items"), list):
                yield from _resources(document["items"])
            else:
                yield document


def _only_buffer(documents: list[Any]) -> dict[Any, Any]:
    resources = list(_resources(documents))
    buffers = [resource for resource in resources if resource.get("kind") == KIND]
    if not buffers:
        kinds = ", ".join(repr(r["kind"]) for r in resources[:10] if "kind" in r) or "none"
        raise InvalidInput(f"no document has 'kind: {KIND}' (kinds found: {kinds})")
    if len(buffers) > 1:
        names = ", ".join(repr(_name(buffer)) for buffer in buffers[:10])
        raise InvalidInput(f"there are {len(buffers)} {KIND}s ({names}); give each its own file")
    return buffers[0]


def _name(resource: dict[Any, Any]) -> object:
    metadata = resource.get("metadata")
    return metadata.get("name") if isinstance(metadata, dict) else None


def _manifest(resource: dict[Any, Any]) -> Manifest:
    for key in resource:
        if key not in _KEYS:
            in_spec = key in {field.name for field in dataclasses.fields(BufferSpec)}
            cure = "indent it under spec" if in_spec else suggestion(key, _KEYS)
            raise InvalidInput(f"unknown key {key!r}: {cure}")
    if resource.get("apiVersion") != API_VERSION:
        raise InvalidInput(f"apiVersion must be {API_VERSION}, got {resource.get('apiVersion')!r}")
    name = _name(resource)
    if not (
        isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and re.fullmatch(NAME_PATTERN, name)
    ):
        raise InvalidInput(f"{NAME_MESSAGE}; got {name!r}")
    if resource.get("spec") is None:
        raise InvalidInput("spec is required")
    spec = spec_from_manifest(resource["spec"])
    return Manifest(name, spec, has_shards=resource["spec"].get("shards") is not None)
