"""The reference pages say what the code does."""

import re

from replaymesh import _manifest, _pack, _resize, _supervisor, _yaml
from replaymesh._objects import store, upload
from replaymesh.cli._text import size_text
from replaymesh.engine import apply, engine, relay
from replaymesh.engine.decide.settings import MAX_TOPICS
from replaymesh.model import config, schema, texts
from replaymesh.model.budget import Budget
from replaymesh.model.settings import resource as spec
from replaymesh.model.settings import table as settings
from replaymesh.model.settings.field import MAX_AXES
from replaymesh.protocol import liveness, messages
from replaymesh.session import holdings, step_scanner, writer
from tests.docs import settings_page
from tests.docs.pages import ROOT, text_of
from tests.release import surface


def test_the_settings_page_is_up_to_date():
    assert text_of("settings") == settings_page.render(), "run `make settings-page`"


def test_the_api_pages_have_every_public_name_and_signature():
    page = (text_of("python-api") + text_of("pipelines")).replace('"', "'")
    words = set(re.findall(r"\w+", " ".join(re.findall("`[^`\n]+`", page))))
    missing = []
    for line in surface.module_lines("replaymesh"):
        *owners, name, arguments = re.fullmatch(r"\w+(?:\.(\w+))?\.(\w+)(\(.*\))?.*", line).groups()
        if owners[0] in ("Table", "Field") or name.startswith("__"):
            continue
        if name not in words or (arguments and f"{name}{arguments}`" not in page):
            missing.append(line)
    assert not missing


def test_the_cli_page_has_every_flag():
    flags = set(re.findall(r"--[\w-]+", "\n".join(surface.command_lines())))
    assert flags and flags <= set(re.findall(r"--[\w-]+", text_of("cli")))


def test_the_architecture_names_files_that_exist():
    folders = ("buffer_pod", "client", "cpp", "operator")
    paths = [str(path) for folder in folders for path in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:py|cpp))`", text_of("architecture"))
    assert named and not [n for n in named if not any(path.endswith(f"/{n}") for path in paths)]


LIMITS = {
    "An object that is written": store.PART_BYTES * store.MAX_PARTS >> 30,
    "Tries of a request": store._RETRIES + 1,
    "Aborting an upload": upload._ABORT_SECONDS,
    "Shards": config.MAX_SHARDS,
    "Tables": config.MAX_TABLES,
    "Topics": MAX_TOPICS,
    "Requests waiting": engine.MAX_WAITERS,
    "Requests that one shard is relaying": relay.MAX_FORWARDS,
    "A resource's name": _manifest.MAX_NAME_LENGTH,
    "A manifest's size": _manifest.MAX_FILE_BYTES >> 20,
    "A manifest's values": _yaml.MAX_NODES,
    "Fields in a step": settings.MAX_FIELDS,
    "Nesting": schema.MAX_DEPTH,
    "Characters in a key": settings.MAX_PATH_LENGTH,
    "Nesting of a `json`": texts.MAX_JSON_DEPTH,
    "Stages": settings.MAX_STAGES,
    "Ranks": _pack.MAX_RANKS,
    "A `lease`": holdings.MAX_LEASE_SECONDS,
    "Axes": MAX_AXES,
    "One value": schema.MAX_VALUE_BYTES >> 20,
    "Items in a batch": messages.MAX_ROWS,
    "A batch of `steps`": step_scanner.MAX_HELD_BYTES >> 20,
    "`num_envs`": writer.MAX_ENVS,
    "Bytes held back": writer.MAX_HELD_BYTES >> 20,
    "The same, while the buffer has a": writer.MAX_HELD_BYTES_IN_CONTROL_LOOP >> 20,
    "Items held back": writer.MAX_HELD_ITEMS,
    "A silent shard": liveness.PATIENCE_SECONDS,
    "An item of a use-limited": apply.LEASE_SECONDS,
    "`serve` waits": _resize.START_SECONDS,
    "`serve` kills": _supervisor._STOP_SECONDS,
}


def test_the_limits_page_has_the_codes_values():
    def stated(row):
        figure = re.search(rf"\n\| {row}[^|]*\| ([\d,.]*\d)", text_of("limits"))[1]
        return float(figure.replace(",", ""))

    assert {row: stated(row) for row in LIMITS} == LIMITS


def test_the_limits_page_has_the_shards_budgets():
    rows = re.findall(r"\n\| (\d+[MG]i)[^|]*\| (.*) \| (.*) \|", text_of("limits"))
    assert rows
    for memory, *stated in rows:
        budget = Budget.for_memory(spec.parse_bytes(memory))
        assert stated == [size_text(budget.transit_bytes), size_text(budget.store_bytes)]
