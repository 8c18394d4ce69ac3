"""`steps`, export and import, for JSON, lists of text, groups and stages."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaymesh as rm
from replaymesh._parquet import exporting, source
from tests.contract.helpers import column, only_batch, told
from tests.pipelines.support import ROLLOUTS, finish, generate, stages_by_number, submit
from tests.pipelines.test_texts import JSON, VALUES
from tests.steps.support import items_of
from tests.steps.test_parquet import export, import_, imported

GROUPS = {"item": "group", "fields": {"task": {"shared": True}}}
LATER = ("tokens", "policy_version", "reward")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_ROWS", 3)
    monkeypatch.setattr(exporting, "_GROUP_ROWS", 4)
    return tmp_path / "steps.parquet"


def write(path, **columns):
    pq.write_table(pa.table(columns), path)


def assert_refused(path, cause, choices=None, **settings):
    buffer = rm.Buffer(**{"capacity": 99} | settings)
    with pytest.raises(rm.InvalidInput, match=cause):
        import_(buffer, path, **choices or {})
    assert len(buffer) == 0


@pytest.mark.parametrize("fields", [{}, JSON], ids=["undeclared", "declared"])
def test_json_comes_back(path, fields):
    buffer, values = rm.Buffer(capacity=99, fields=JSON), [*VALUES, "12", 0.1, "\\\ud800"]
    buffer.extend({"chat": values})
    assert repr([each for steps in buffer.steps(2) for each in steps["chat"]]) == repr(values)
    assert export(buffer, path).warnings == []
    assert repr(list(map(json.loads, pq.read_table(path)["chat"].to_pylist()))) == repr(values)
    copy = imported(path, fields=fields)
    assert repr(column(copy, "chat")) == repr(values)
    import_(copy, path)
    assert repr(column(copy, "chat")) == repr(values * 2)


def test_text_that_parquet_changes_is_told(path):
    buffer = rm.Buffer(capacity=9, fields=JSON)
    buffer.add({"chat": "\ud800" + "\udc00", "turns": ["a", "\udc80"]})
    chat, turns = export(buffer, path).warnings
    assert "'chat' has text with lone" in chat and "'turns' has text with lone" in turns
    assert pq.read_table(path)["turns"].to_pylist() == [["a", "\\udc80"]]


@pytest.mark.parametrize("word", ["é\0", b"\xff\0"])
@pytest.mark.parametrize("has_note", [True, False])
def test_lists_of_text_come_back(path, word, has_note):
    rows, buffer = [[word, word[:0]], [], [], [], [], [], [word]], rm.Buffer(capacity=99)
    buffer.extend({"turns": rows})
    assert [row.tolist() for steps in buffer.steps(2) for row in steps["turns"]] == rows
    export(buffer, path)
    assert pq.read_table(path)["turns"].to_pylist() == rows
    if not has_note:
        write(path, turns=rows)
    assert [row.tolist() for row in only_batch(imported(path))["turns"]] == rows


def test_another_programs_chats_become_json(path):
    chats = [[{"role": "user", "content": "12"}], [], None, [{"role": "tool", "content": None}]]
    write(path, chat=chats)
    fields = {"chat": {"dtype": "json", "optional": True}}
    assert column(imported(path, fields=fields), "chat") == chats
    assert_refused(path, "'chat': it is list<.*Declare it with dtype: json")


@pytest.mark.parametrize(
    ("values", "field", "cause"),
    [
        (["1", "plain"], {"dtype": "json"}, "row 1: column 'x'.* is not JSON"),
        (["1", "NaN"], {"dtype": "json"}, "row 1: field 'x'.* is not JSON"),
        (["1", None], {"dtype": "json"}, "row 1: column 'x': it has nulls"),
        ([b"1"], {"dtype": "json"}, "'x'.* JSON cannot hold"),
        ([{"a": "1"}], {"dtype": "json"}, "no column 'x'"),
        ([["a"], [None]], {}, "row 1: column 'x': it has nulls inside"),
        ([["a"]], {"dtype": "bytes", "ragged": True}, r"'x'.* the field is bytes\[any\]"),
        ([["1"]], {"dtype": "int32", "ragged": True}, r"'x'.* the field is int32\[any\]"),
        (["ab"], {"dtype": "str", "ragged": True}, r"'x'.* the field is str\[any\]"),
    ],
)
def test_a_column_that_does_not_fit_is_named(path, values, field, cause):
    write(path, x=values)
    assert_refused(path, cause, fields={"x": field})


def test_groups_come_back_with_their_shared_fields(any_buffer, path):
    shared = {"shared": True}
    fields = {"prompt": shared | {"ragged": True}, "chat": shared | JSON["chat"]}
    settings = {"item": "group", "fields": fields | {"tags": shared, "score": shared}}
    buffer = any_buffer(capacity=99, **settings)
    for rows in (1, 7, 2, 3):
        once = {"prompt": np.arange(rows), "chat": [{"a": rows}], "tags": ["t"] * rows}
        buffer.extend(once | {"score": np.nan, "n": np.arange(rows), "done": np.ones(rows, bool)})
    result = export(buffer, path)
    assert (result.steps, result.episodes) == (13, 4)
    table = pq.read_table(path)
    assert table["step"] == table["n"]
    assert sorted(map(len, table["tags"].to_pylist())) == [1, 2, 2, 3, 3, 3, *[7] * 7]
    assert items_of(imported(path, **settings)) == items_of(buffer)


@pytest.mark.parametrize("row", [1, 3, 4, 6])
def test_a_shared_column_that_varies_in_a_group_is_refused(path, row):
    write(path, episode=[0] * 5 + [1] * 2, task=(np.arange(7) >= row) * 1, n=np.arange(7))
    assert_refused(path, f"row {row}: column 'task' differs", **GROUPS)


def test_a_file_is_one_group_only_if_that_is_asked_for(path):
    write(path, task=[5] * 4, done=[False, True] * 2)
    assert_refused(path, "no column 'episode' to tell the groups", **GROUPS)
    assert only_batch(imported(path, {"episode": ""}, **GROUPS)).lengths.tolist() == [4]


def test_a_staged_table_is_exported_whole_and_imported_at_its_first_stage(new_buffer, path):
    buffer = new_buffer(**ROLLOUTS)
    finish(buffer, range(4))
    with told():
        export(buffer, path)
    fields = {name: field | {"stage": None} for name, field in ROLLOUTS["fields"].items()}
    assert items_of(imported(path, item="group", fields=fields)) == items_of(buffer)

    submit(buffer, [4, 5])
    generate(buffer, 1)
    with told("2 items .* are not through all stages"):
        assert export(buffer, path).episodes == 6
    assert_refused(path, "at stage 'generate'.*--skip tokens", **ROLLOUTS)
    copy = imported(path, {"skipped": LATER}, **ROLLOUTS)
    assert stages_by_number(copy) == dict.fromkeys(range(6), 0)
    generate(copy, 6)
    assert stages_by_number(copy) == dict.fromkeys(range(6), 1)
    with pytest.raises(rm.InvalidInput, match=r"'reward'.* at stage 'score'"):
        import_(copy, path, skipped=LATER[:2])


def test_an_export_says_how_many_stages_each_row_has_finished(any_buffer, path):
    buffer = any_buffer(**ROLLOUTS)
    finish(buffer, range(3))
    submit(buffer, [3, 4, 5])
    generate(buffer, 2)
    buffer.claim("score", 1)
    with told("not through all stages"):
        export(buffer, path)
    rows = pq.read_table(path).to_pylist()
    assert {(row["number"], row["stages"]) for row in rows} == {*stages_by_number(buffer).items()}

    for skipped, stage in [((), 2), (["reward"], 1)]:
        copy = rm.Buffer(capacity=99, item="group")
        (warning,) = import_(copy, path, skipped=skipped).warnings
        unfinished = sum(row["stages"] < stage for row in rows)
        assert warning.startswith(f"{unfinished} of the 12 steps") and "'stages'" in warning
        assert "stages" not in only_batch(copy)


def test_a_field_named_stages_keeps_its_column(path):
    buffer = rm.Buffer(capacity=9, stages=["a"], fields={"y": {"dtype": "int8", "stage": "a"}})
    buffer.extend({"stages": [7, 8]})
    buffer.update(buffer.claim("a", 1).ids, {"y": [5]})
    with told("not through all stages"):
        export(buffer, path)
    rows = pq.read_table(path, columns=["stages", "y", "stages_"]).to_pylist()
    assert sorted(tuple(row.values()) for row in rows) == [(7, 5, 1), (8, 0, 0)]


def test_staged_steps_stand_alone(path):
    write(path, episode=[0, 0, 0, 0, 1], x=np.arange(5))
    buffer = rm.Buffer(capacity=9, stages=["a"], fields={"y": {"dtype": "int8", "stage": "a"}})
    (warning,) = import_(buffer, path).warnings
    assert "each step stands alone" in warning
    assert buffer.claim("a", 9)["x"].tolist() == [0, 1, 2, 3, 4]


def test_each_staged_step_is_read_once(any_buffer):
    buffer = any_buffer(capacity=999, stages=["a"], fields={"y": {"dtype": "int64", "stage": "a"}})
    buffer.extend({"x": np.arange(300)})
    work = buffer.claim("a", 100)
    buffer.update(work.ids, {"y": work["x"] + 1})
    with told("not through all stages"):
        rows = [row for each in buffer.steps(70) for row in zip(each["x"], each["y"], strict=True)]
    assert sorted(rows) == [(x, (x + 1) * (x in work["x"])) for x in range(300)]
