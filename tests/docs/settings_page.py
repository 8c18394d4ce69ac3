"""Fills the tables of docs/settings.md from the settings' declarations: `make settings-page`."""

import dataclasses
import re

from replaymesh.model.settings import expose, metadata, recovery
from replaymesh.model.settings.declaration import camel_case
from replaymesh.model.settings.field import FIELD_RULES, MAX_AXES, Field
from replaymesh.model.settings.table import TABLE_RULES, Table
from tests.docs.pages import PAGES

CUSTOM_VALUES = {
    "stages": "a list of up to 16 names",
    "fields": "See [below](#a-field)",
    "roles": "See [layouts](layouts.md)",
    "shape": f"Up to {MAX_AXES} lengths",
    "annotations": f"Up to {metadata.MAX_ENTRIES} entries of text",
    "source_ranges": f"Up to {expose.MAX_SOURCE_RANGES}; only with `LoadBalancer`",
    "pod_template": "As a pod's `metadata` and `spec`",
    "compress": "`auto`, `true`, `false`, `jpeg`",
}


def number(value):
    return f"{value:,}" if value < 10**6 else f"{value:.0e}".replace("e+0", "e").replace("e+", "e")


def values(field):
    setting = field.metadata["setting"]
    if setting.kind == "custom":
        return CUSTOM_VALUES[field.name]
    if setting.choices:
        return ", ".join(f"`{choice}`" for choice in setting.choices)
    if setting.kind == "boolean":
        return "`true`, `false`"
    if setting.pattern == recovery.OBJECT_NAME_PATTERN:
        return "An object's name"
    if setting.kind == "string":
        pattern = f", `{setting.pattern}`" if setting.pattern else ""
        return f"Up to {setting.max_length} characters{pattern}"
    above = "above " * setting.above_minimum
    return f"{above}{number(setting.minimum)} to {number(setting.maximum)}"


def default(field):
    if field.default is field.default_factory is dataclasses.MISSING:
        return "required"
    if field.default in (None, (), dataclasses.MISSING):
        return "unset"
    return f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"


def table_of(cls):
    lines = ["| Setting | Default | Values | Meaning |", "|---|---|---|---|"]
    for field in dataclasses.fields(cls):
        setting = field.metadata["setting"]
        name = f"`{camel_case(field.name)}`{' (live)' * setting.live}"
        # Backticks keep Markdown from reading a power as emphasis.
        meaning = re.sub(r"\(abs.*\*\* alpha", r"`\g<0>`", setting.description)
        lines.append(f"| {name} | {default(field)} | {values(field)} | {meaning} |")
    return "\n".join(lines)


def render():
    sections = {
        "table": table_of(Table),
        "field": table_of(Field),
        "expose": table_of(expose.Expose),
        "backup": table_of(recovery.Backup),
        "rules": "\n".join(f"- {rule.message}." for rule in TABLE_RULES + FIELD_RULES),
    }
    text = PAGES["settings"].read_text()
    for name, section in sections.items():
        start, end = f"<!-- generated:{name} -->", "<!-- /generated -->"
        before, rest = text.split(start)
        text = f"{before}{start}\n\n{section}\n\n{end}{rest.split(end, 1)[1]}"
    return text


if __name__ == "__main__":
    PAGES["settings"].write_text(render())
