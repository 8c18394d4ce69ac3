"""Reads a ReplayBuffer from a YAML file, so that it means here what it means to kubectl."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from replaymesh._paths import path_to_read
from replaymesh.model.errors import InvalidInput
from replaymesh.model.settings.declaration import camel_case, check_rules, suggestion
from replaymesh.model.settings.field import Field
from replaymesh.model.settings.resource import (
    CLUSTER_RULES,
    SECTIONS,
    BufferSpec,
    spec_from_manifest,
)
from replaymesh.model.settings.table import Table
from replaymesh.session.notices import warn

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
_SECTIONS = {camel_case(name): cls for name, cls in SECTIONS.items()}
_KEYS = ("apiVersion", "kind", "metadata", "spec", "status")


@dataclasses.dataclass(frozen=True)
class Manifest:
    name: str
    spec: BufferSpec
    #: Whether `spec.shards` is written in the file, rather than the default.
    has_shards: bool = False


def read_manifest(path: object, *, for_cluster: bool = True) -> Manifest:
    """Read the one ReplayBuffer in a file. Documents of other kinds are passed over.

    What kubectl would refuse or read otherwise is an error `for_cluster`, and else a warning.
    """
    from replaymesh._yaml import YamlFile  # PyYAML is slow to import.

    if isinstance(path, str) and "\n" in path and KIND in path:
        raise InvalidInput(
            "this is a manifest's text: save it in a file, and give that file's path"
        )
    path = path_to_read(path)
    try:
        file = YamlFile(_read_text(path))
        resources = list(file.resources())
        buffers = [file.value(node, _needs_text) for kind, node in resources if kind == KIND]
        manifest = manifest_of(_only_one(buffers, [kind for kind, _ in resources]))
        if for_cluster and file.differences:
            raise InvalidInput(file.differences[0])
        check_rules(manifest.spec, CLUSTER_RULES if for_cluster else ())
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None
    except RecursionError:
        raise InvalidInput(f"{path}: its values are nested too deeply") from None
    for message in dict.fromkeys(file.differences + file.doubts):
        warn(f"{path}: {message}")
    return manifest


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise InvalidInput(f"a manifest may have at most {MAX_FILE_BYTES // 2**20} MiB")
    if not content.strip():
        raise InvalidInput(f"it is empty, so no document has 'kind: {KIND}'")
    # Windows PowerShell redirects output as UTF-16.
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    try:
        # Files that were joined together carry a byte order mark at the start of each.
        return re.sub("(?m)^\ufeff", "", content.decode(encoding))
    except UnicodeDecodeError as error:
        raise InvalidInput(f"byte {error.start} is not text: save the file as UTF-8") from None


def _needs_text(place: tuple[Any, ...]) -> bool:
    owner: Any
    match place:
        case ("metadata", "name" | "namespace") | ("metadata", "labels" | "annotations", _):
            return True
        case ("spec", "tables", _, "roles", _) | ("spec", "expose", "annotations", _):
            return True
        case ("spec", "inheritedMetadata", _, _) | ("spec", "allowedNamespaces", _):
            return True
        case ("spec", _):
            owner = BufferSpec
        case ("spec", section, _) if section in _SECTIONS:
            owner = _SECTIONS[section]
        case ("spec", "tables", _, _):
            owner = Table
        case ("spec", "tables", _, "fields", _, _):
            owner = Field
        case _:
            return False
    settings = {
        camel_case(each.name): each.metadata["setting"] for each in dataclasses.fields(owner)
    }
    return place[-1] in settings and settings[place[-1]].kind == "string"


def _only_one(buffers: list[dict[str, Any]], kinds: list[str]) -> dict[str, Any]:
    if not buffers:
        found = ", ".join(map(repr, kinds[:10])) or "none"
        raise InvalidInput(f"no document has 'kind: {KIND}' (kinds found: {found})")
    if len(buffers) > 1:
        names = ", ".join(repr(_name(buffer)) for buffer in buffers[:10])
        raise InvalidInput(f"there are {len(buffers)} {KIND}s ({names}); give each its own file")
    return buffers[0]


def _name(resource: dict[Any, Any]) -> object:
    metadata = resource.get("metadata")
    return metadata.get("name") if isinstance(metadata, dict) else None


def manifest_of(resource: dict[Any, Any]) -> Manifest:
    for key in resource:
        if key not in _KEYS:
            in_spec = key in {camel_case(field.name) for field in dataclasses.fields(BufferSpec)}
            cure = "indent it under spec" if in_spec else suggestion(key, _KEYS)
            raise InvalidInput(f"unknown key {key!r}: {cure}")
    if resource.get("apiVersion") != API_VERSION:
        raise InvalidInput(f"apiVersion must be {API_VERSION}, got {resource.get('apiVersion')!r}")
    if resource.get("kind") != KIND:
        raise InvalidInput(f"kind must be {KIND}, got {resource.get('kind')!r}")
    name = _name(resource)
    if not (
        isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and re.fullmatch(NAME_PATTERN, name)
    ):
        raise InvalidInput(f"{NAME_MESSAGE}; got {name!r}")
    if resource.get("spec") is None:
        raise InvalidInput("spec is required")
    spec = spec_from_manifest(resource["spec"])
    return Manifest(name, spec, has_shards=resource["spec"].get("shards") is not None)
