"""A release's shards take today's defaults, and refuse by name each setting that they lack.

The settings are found by comparing the declarations, so a new one is covered as it is added.
"""

import contextlib
import json
import re

import pytest

from tests.compatibility import actions, kinds, later_settings
from tests.compatibility.checks import assert_same
from tests.compatibility.shards import CONFIGURE, FAILURE, REPORT, Shards, ask, config_at
from tests.compatibility.sides import Raised

STAGED = {"capacity": 10, "stages": ["a"], "fields": {"x": {"dtype": "int32", "stage": "a"}}}
#: For a new setting that none of the guesses suits, by class and name: a table that sets it.
EXAMPLES = {
    ("Table", "roles"): {"capacity": 10, "roles": {"reward": "rew"}},
    ("Field", "quality"): {"capacity": 10, "fields": {"obs": {"compress": "jpeg", "quality": 50}}},
    ("Table", "stages"): STAGED,
    ("Table", "max_attempts"): STAGED | {"maxAttempts": 2},
    ("Field", "stage"): STAGED,
    ("Field", "shared"): {"capacity": 10, "item": "group", "fields": {"x": {"shared": True}}},
}
#: A setting that cannot stand without another new one. A shard names the first that it lacks.
NEEDS = {"stages": "stage", "max_attempts": "stage", "shared": "group"}


def camel_case(name):
    return re.sub("_(.)", lambda match: match[1].upper(), name)


def new_settings(old, new):
    """Class, name, whether it is live, and values that the release cannot know."""
    known = old.run(later_settings.declared)
    for key, about in new.run(later_settings.declared).items():
        if key in known:
            added = [choice for choice in about["choices"] if choice not in known[key]["choices"]]
            yield from ((*key, about["live"], [choice]) for choice in added)
        else:
            guesses = about["choices"] or (2, 0.5, about["minimum"], True, False, "obs", ["obs"])
            yield *key, about["live"], [g for g in guesses if g not in (about["default"], None)]


def table_that_sets(side, owner, name, values):
    """The first kind of table, and the first of the values, that the working tree allows."""
    if (owner, name) in EXAMPLES:
        return side.run(actions.table, EXAMPLES[owner, name] | {"name": "added"})
    for entry in kinds.TABLES.values():
        for value in values:
            given = {camel_case(name): value}
            given = given if owner == "Table" else {"fields": {"obs": given}}
            with contextlib.suppress(Raised):
                return side.run(actions.table, entry | given | {"name": "added"})
    pytest.fail(f"no guess suits {owner}.{name}: add a table that sets it to EXAMPLES")


def test_old_shards_take_a_config_of_todays_defaults(old, new, tmp_path):
    plain = {"plain": {"name": "plain", "capacity": 10, "fields": {"obs": {}}}}
    with new.rm.serve(kinds.manifest(tmp_path, plain | kinds.TABLES)) as server:
        todays = config_at(server.address)
    with Shards(tmp_path, plain, 1) as shards:
        shards.start_all(old)
        config = config_at(shards.address)
        offered = todays | {key: config[key] for key in ("uid", "endpoints")}
        answer = ask(
            shards.address, CONFIGURE, json.dumps(offered | {"epoch": config["epoch"] + 1})
        )
        assert answer[0] == REPORT, answer
        assert list(answer[1]["tables"]) == ["plain", *kinds.TABLES]


def test_old_shards_refuse_each_new_setting_by_name(old, new, tmp_path):
    new.run(later_settings.invent)
    settings = list(new_settings(old, new))
    assert {setting[:2] for setting in settings} >= later_settings.INVENTED.items()

    with Shards(tmp_path, {"steps": kinds.TABLES["steps"]}, 2) as shards:
        shards.start_all(old, old)
        config = config_at(shards.address)
        with new.rm.connect(shards.address) as buffer:
            new.run(actions.write, buffer, 0)
            before = new.run(actions.scan, buffer), new.run(actions.settings, buffer)

            for owner, name, is_live, values in settings:
                table = table_that_sets(new, owner, name, values)
                tables = [*config["tables"], new.run(later_settings.as_sent, table)]
                offered = json.dumps(config | {"epoch": config["epoch"] + 1, "tables": tables})
                tag, kind, message, *_ = ask(shards.address, CONFIGURE, offered)
                assert (tag, kind) == (FAILURE, "input")
                assert camel_case(name) in message or NEEDS.get(name, name) in message
                if is_live:
                    with pytest.raises(Raised) as raised:
                        buffer.configure(capacity=10, **{name: getattr(table, name)})
                    assert raised.value.kind == "InvalidInput"
                    assert camel_case(name) in raised.value.message

            assert [config_at(endpoint) for endpoint in shards.endpoints] == [config] * 2
            assert new.run(actions.settings, buffer) == before[1]
            assert_same({"steps": new.run(actions.scan, buffer)}, {"steps": before[0]}, ids=True)
            buffer.configure(capacity=10)
            assert new.run(len, buffer) == 10


def test_old_clients_that_name_their_table_work_beside_a_default_table(old, new):
    tables = [{"name": name, "capacity": 10} for name in ("replay", "online")]
    with new.rm.serve(tables, 2, default_table="online") as server:
        with old.rm.connect(server.address, "online") as buffer:
            buffer.add({"x": 1})
        with new.rm.connect(server.address) as buffer:
            assert new.run(len, buffer) == 1
        with pytest.raises(Raised, match="several tables"):
            old.rm.connect(server.address)


def test_the_default_table_outlasts_an_old_clients_configure(old, new):
    tables = [{"name": name, "capacity": 10} for name in ("replay", "online")]
    with new.rm.serve(tables, 2, default_table="online") as server:
        with old.rm.connect(server.address, "replay") as buffer:
            buffer.configure(capacity=20)
        ports = [each.rpartition(":")[2] for each in config_at(server.address)["endpoints"]]
        configs = [config_at(f"127.0.0.1:{port}") for port in ports]
        assert [config["tables"][0]["capacity"] for config in configs] == [20] * 2
        assert [config.get("default_table") for config in configs] == ["online"] * 2
