"""Export and import, on the library's side. tests/integrations has other programs' files."""

import collections
import decimal
import os

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import simplejpeg

import replaymesh as rm
from replaymesh import _parquet
from replaymesh._parquet import exporting, source
from replaymesh._parquet.outbox import ImportOutbox
from replaymesh.model import _store
from replaymesh.model.settings.field import DTYPES, TEXT_TYPES
from replaymesh.session.scanner import Scanner
from tests.contract.helpers import column, told
from tests.model.scenarios import Scenario
from tests.steps.support import History, episodes_of, items_of, plain, rows_of

Arm = collections.namedtuple("Arm", "joints grip")
SEQUENCES = {"item": "sequence", "length": 4, "stride": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.parquet"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_ROWS", 7)
    monkeypatch.setattr(exporting, "_GROUP_ROWS", 11)


def export(buffer, path):
    buffer.flush()
    return _parquet.export(path, buffer._table, 60)


def import_(buffer, path, **choices):
    return _parquet.import_steps(path, buffer._table, _parquet.Choices(**choices), 60)


def imported(path, choices=None, **settings):
    buffer = rm.Buffer(**{"capacity": 10_000} | settings)
    assert import_(buffer, path, **choices or {}).warnings == []
    return buffer


def written(episodes, **settings):
    buffer = rm.Buffer(**{"capacity": 10_000} | settings)
    for steps in episodes:
        buffer.extend(steps)
        buffer.end_episode()
    return buffer


def some_episodes(lengths=(9, 1, 14, 5)):
    random, episodes = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        obs = random.random((length + 1, 3), np.float32)
        steps = {"obs": obs[:-1], "reward": random.random(length, np.float32), "next_obs": obs[1:]}
        episodes.append(steps | {"terminated": (np.arange(length) == length - 1) & (number != 2)})
    return episodes


def as_table(episodes, ids=None):
    """As another program would write them: lists of any length, and no note."""
    parts = []
    for number, steps in enumerate(episodes):
        length = len(steps["reward"])
        keys = {"episode": [ids[number] if ids else number] * length, "step": np.arange(length)}
        parts.append(pa.table(keys | {k: list(v) if v.ndim > 1 else v for k, v in steps.items()}))
    return pa.concat_tables(parts)


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, pa.array(values))


# --- Our own files ---


@pytest.mark.filterwarnings("ignore::replaymesh.DataWarning")
@pytest.mark.parametrize("seed", range(12))
def test_importing_gives_what_writing_the_steps_would(seed, path, small_chunks):
    scenario = Scenario(seed, 0)
    settings = scenario.settings | {"capacity": 1000}
    of_items = ("at", "n_step", "future")
    fields = {
        name: {k: v for k, v in field.items() if k not in of_items}
        for name, field in settings["fields"].items()
    }
    history = History(scenario, rm.Buffer(capacity=1000, fields=fields), streams=1)
    history.write(120)
    assert export(history.buffer, path).steps == 120

    expected = rm.Buffer(seed=0, **settings)
    for each in history.streams[0]:
        if each.index == 0:
            expected.end_episode()
        expected.add(each.step)
    expected.end_episode()
    buffer = rm.Buffer(seed=0, **settings)
    result = import_(buffer, path)
    assert items_of(buffer) == items_of(expected)
    assert (result.items, result.steps) == (len(expected), len(rows_of(expected)))
    assert len(result.warnings) == (result.steps < 120)


def odd_steps(count):
    random = np.random.default_rng(0)

    def numbers(dtype, *shape):
        dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
        if dtype.kind in "iu":
            return random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
        values = random.choice([0, -0.0, 1 / 3, -1e4, 6e-8, np.inf, np.nan], (2, *shape))
        return (
            values[0] + 1j * np.nan_to_num(values[1], posinf=2) if dtype.kind == "c" else values[0]
        ).astype(dtype)

    numeric = [dtype for dtype in DTYPES if dtype not in TEXT_TYPES]
    lengths = random.integers(0, 3, count) * (np.arange(count) > 12)
    return {
        "scalar": {dtype: numbers(dtype, count) for dtype in numeric},
        "matrix": {dtype: numbers(dtype, count, 2, 3) for dtype in numeric},
        "ragged": {d: rm.Ragged(numbers(d, lengths.sum(), 2), lengths) for d in numeric},
        "hollow": (np.zeros((count, 0)), np.zeros((count, 2, 0, 3), np.int8)),
        "arm": Arm(numbers("float32", count, 1), {3: numbers("uint8", count), "none": {}}),
        "image": numbers("uint8", count, 20, 20, 3),
        "text": [["", "é\0𝛌", "plain"][n % 3] for n in range(count)],
        "blob": [random.bytes(n % 4) for n in range(count)],
        "sometimes": [None if n % 2 else 1.5 for n in range(count)],
        "a.b": np.arange(count),
        "a": {"b": -np.arange(count)},
        "episode": np.arange(count) + 100,
        "episode_": np.arange(count) + 200,
        "Step": np.arange(count) + 300,
    }


def test_every_kind_of_field_comes_back_exactly(path, small_chunks):
    fields = {"ragged": {"ragged": True}, "sometimes": {"optional": True}, "hollow.0": {}}
    original = written([odd_steps(30), odd_steps(3)], fields=fields)
    result = export(original, path)
    assert vars(result) == {
        "steps": 33,
        "episodes": 2,
        "bytes": path.stat().st_size,
        "warnings": [],
    }

    file = pq.read_table(path)
    assert file.column_names[:2] == ["episode", "step"]
    assert file.column_names[-5:] == ["a.b_", "a.b", "episode__", "episode_", "Step_"]
    assert file["step"].to_pylist() == [*range(30), *range(3)]
    assert file["text"].to_pylist()[:3] == ["", "é\0𝛌", "plain"]

    for settings in ({}, {"fields": fields}):
        copy = imported(path, **settings)
        assert copy._table.layout.schema == original._table.layout.schema
        assert episodes_of(copy) == episodes_of(original)
    import_(original, path)
    assert episodes_of(original) == sorted(episodes_of(copy) * 2, key=repr)


def test_agents_that_never_appear_do_not_change_how_an_episode_ends(path):
    fields = {"terminated": {"optional": True}, "terminated.b": {"dtype": "bool"}}
    settings = {"capacity": 100, "n_step": 2, "fields": fields}
    original = rm.Buffer(**settings)
    for flags in ({"a": False}, {"a": True}, {"a": False, "b": False}, {"a": True}, {"b": True}):
        original.add({"obs": 0, "next_obs": 0, "reward": 1.0, "terminated": flags})
    original.add({"obs": 0, "next_obs": 0, "reward": 1.0, "terminated": {"a": True, "b": False}})
    original.end_episode()
    export(original, path)
    expected = items_of(original)
    assert items_of(imported(path, **settings)) == expected

    # Other programs keep the columns, and drop the metadata.
    pq.write_table(pq.read_table(path).replace_schema_metadata(), path)
    assert items_of(imported(path, **settings)) == expected
    original.clear()
    import_(original, path)
    assert items_of(original) == expected


@pytest.mark.parametrize("shape", [(16, 24, 3), (3, 16, 24), (16, 24)])
def test_jpeg_frames_are_never_encoded_again(shape, path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (6, *shape), np.uint8)
    fields = {
        "obs": {"compress": "jpeg", "stack": 2},
        "wrist": {"compress": "jpeg", "optional": True},
    }
    steps = {"obs": frames[:-1], "next_obs": frames[1:], "wrist": [frames[0], *[None] * 4]}
    original = written([steps], fields=fields)
    export(original, path)
    file = pq.read_table(path)
    assert simplejpeg.decode_jpeg_header(file["obs"][0].as_py())[:2] == (16, 24)
    assert file["obs"][1:] == file["next_obs"][:-1] and file["wrist"].null_count == 4

    monkeypatch.delattr(simplejpeg, "encode_jpeg")
    copy = imported(path, fields=fields, **SEQUENCES)
    export(copy, path)
    assert pq.read_table(path).drop_columns("episode") == file.drop_columns("episode")
    assert episodes_of(copy) == episodes_of(imported(path)) == episodes_of(original)


def test_large_values_go_out_of_and_into_tables_that_spill(path, buffer_on):
    frames = np.random.default_rng(0).integers(0, 256, (121, 210, 210), np.uint8)
    steps = {"obs": frames[:-1], "next_obs": frames[1:], "reward": np.ones(120, np.float32)}
    original = buffer_on(2, capacity=1000, n_step=3, spill=True)
    original.extend(steps)
    original.end_episode()
    assert export(original, path).steps == 120
    copy = buffer_on(2, capacity=1000, spill=True, **SEQUENCES)
    assert import_(copy, path).warnings == []
    (batch,) = copy.steps()
    assert plain(batch.data) == plain(steps) and batch.indices.tolist() == list(range(120))


def test_text_that_parquet_cannot_hold_is_escaped_with_a_warning(path):
    (warning,) = export(written([{"name": ["fine", "a\udc80"]}]), path).warnings
    assert "'name' has text with lone surrogates" in warning
    assert pq.read_table(path)["name"].to_pylist() == ["fine", "a\\udc80"]


def test_an_empty_table_gives_a_file_that_changes_nothing(path):
    assert export(rm.Buffer(capacity=1), path).steps == 0
    assert pq.read_table(path).column_names == ["episode", "step"]
    assert imported(path)._table.layout is None


def test_evicted_steps_leave_gaps_that_no_imported_item_spans(path):
    original = written([{"t": np.arange(12)}], capacity=10)
    original.delete(next(original.scan()).ids[4:6])
    export(original, path)
    assert pq.read_table(path)["step"].to_pylist() == [2, 3, 4, 5, 8, 9, 10, 11]
    copy = rm.Buffer(capacity=10, item="episode")
    gaps, late = import_(copy, path).warnings
    assert "1 gaps" in gaps and "1 of the 1 episodes" in late
    assert [each["t"].tolist() for each in copy.scan(1)] == [[2, 3, 4, 5], [8, 9, 10, 11]]


def test_an_export_that_fails_leaves_the_earlier_file(path, monkeypatch):
    buffer = written([{"large": np.zeros((20, 1 << 19), np.uint8)}])
    path.write_text("earlier")
    next_piece_of, calls = Scanner.next_piece_of, []

    def fail_later(*arguments):
        calls.append(path.read_text())
        if len(calls) == 3:
            raise KeyboardInterrupt
        return next_piece_of(*arguments)

    monkeypatch.setattr(Scanner, "next_piece_of", fail_later)
    with pytest.raises(KeyboardInterrupt):
        export(buffer, path)
    assert os.listdir(path.parent) == [path.name] and {*calls, path.read_text()} == {"earlier"}


def test_an_export_says_how_many_items_left_meanwhile(path, monkeypatch):
    buffer = written([{"large": np.zeros((20, 1 << 19), np.uint8)}])
    monkeypatch.setattr(exporting, "_GROUP_ROWS", 2)
    result = _parquet.export(path, buffer._table, 60, lambda *_: buffer.clear())
    assert 0 < result.steps < 20
    assert result.warnings[0].startswith(f"{20 - result.steps} of the items of table 'replay' left")


# --- Other programs' files ---


@pytest.mark.parametrize("order", ["sorted", "interleaved", "shuffled", "reversed"])
@pytest.mark.parametrize("kind", ["int", "text", "dictionary", "uuid"])
def test_rows_may_come_in_any_order(order, kind, path, small_chunks):
    episodes = some_episodes((30, 1, 45, 12))
    ids = {"int": [7, -1, 2**62, 0], "uuid": [bytes([n] * 16) for n in range(4)]}
    table = as_table(episodes, ids.get(kind, ["b", "", "10", "a"]))
    if kind == "dictionary":
        table = replaced(table, "episode", table["episode"].combine_chunks().dictionary_encode())
    if kind == "uuid":
        table = replaced(table, "episode", pa.array(table["episode"].to_pylist(), pa.uuid()))
    rows = {
        "sorted": np.arange(len(table)),
        "interleaved": np.argsort(table["step"], kind="stable"),
        "shuffled": np.random.default_rng(0).permutation(len(table)),
        "reversed": np.arange(len(table))[::-1],
    }[order]
    pq.write_table(table.take(rows), path, row_group_size=20)
    expected = items_of(written(episodes, n_step=3))
    assert items_of(imported(path, n_step=3)) == expected
    if order in ("sorted", "interleaved"):
        pq.write_table(table.take(rows).drop_columns("step"), path)
        buffer = rm.Buffer(capacity=10_000, n_step=3)
        warnings = import_(buffer, path).warnings
        assert items_of(buffer) == expected
        assert ["3 of the 4 episodes are not together" in each for each in warnings] == (
            [True] if order == "interleaved" else []
        )


def test_flags_alone_may_end_the_episodes(path):
    episodes = some_episodes((9, 4))
    pq.write_table(as_table(episodes).drop_columns(["episode", "step"]), path)
    assert items_of(imported(path, **SEQUENCES)) == items_of(written(episodes, **SEQUENCES))


def test_a_folder_is_read_in_natural_order_with_its_partitions(tmp_path):
    episodes = some_episodes([3] * 12)
    table = as_table(episodes)
    pq.write_to_dataset(table, tmp_path / "data", partition_cols=["episode"])
    (tmp_path / "data" / "_SUCCESS").touch()
    (tmp_path / "data" / "README.md").touch()
    (tmp_path / "data" / "latest").symlink_to("episode=11")
    pq.write_table(pa.table({"other": pa.array([], pa.null())}), tmp_path / "data" / "no.parquet")
    narrow = replaced(table[:3], "step", np.arange(3, dtype=np.int8)).drop_columns("episode")
    pq.write_table(narrow, next((tmp_path / "data" / "episode=0").iterdir()))
    settings = {"item": "sequence", "length": 5, "boundary": "cross"}
    assert items_of(imported(tmp_path / "data", **settings)) == items_of(
        written(episodes, **settings)
    )

    pq.write_table(table.drop_columns("obs"), tmp_path / "data" / "meta.parquet")
    with pytest.raises(
        rm.InvalidInput, match=r"only one of .* and meta.parquet has the column 'obs'"
    ):
        imported(tmp_path / "data")


def test_files_whose_episodes_may_have_been_joined_by_mistake_are_told_of(tmp_path):
    def warnings_for(columns, episodes, **choices):
        for number, each in enumerate(episodes):
            table = as_table(each).drop_columns(columns)
            pq.write_table(table.drop_columns("next_obs"), tmp_path / f"{number}.parquet")
        return import_(rm.Buffer(capacity=100, **SEQUENCES), tmp_path, **choices).warnings

    ended, _, cut, _ = some_episodes()
    (warning,) = warnings_for(["step"], [[cut, cut]] * 2)
    assert "2 of the 2 episodes are not together" in warning
    for columns in (["episode", "step"], ["step"]):
        (warning,) = warnings_for(columns, [[cut], [cut]])
        assert warning.startswith("1 of the files end with no end flag")
    assert warnings_for(["episode", "step"], [[cut], [cut]], episode="") == []
    assert warnings_for(["episode", "step"], [[ended], [cut]]) == []


def test_settings_for_a_parent_cover_columns_with_dots_in_their_names(path):
    frames = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    steps = {
        "obs": {"images": {"front": frames[:-1]}, "joints": np.arange(3)},
        "next_obs": {"images": {"front": frames[1:]}, "joints": np.arange(3) + 1},
    }
    fields = {"obs.images": {"compress": "jpeg"}}
    original = written([steps], fields=fields)
    export(original, path)
    pq.write_table(pq.read_table(path).replace_schema_metadata(), path)
    assert episodes_of(imported(path, fields=fields)) == episodes_of(original)


def test_whole_decimals_in_lists_keep_every_digit(path):
    column = pa.array([[decimal.Decimal(2**60 + 1)]], pa.list_(pa.decimal128(38, 0)))
    pq.write_table(pa.table({"sums": column}), path)
    assert next(imported(path).steps())["sums"].tolist() == [[2**60 + 1]]


def test_structs_tensors_decimals_and_nulls(path):
    grid = np.arange(12, dtype=np.int16).reshape(2, 2, 3)
    table = {
        "info": [{"lives": 3, "pose": {"xy": [1.0, 2.0]}}, None],
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(grid),
        "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(grid.transpose(0, 2, 1)),
        "price": [decimal.Decimal("0.25"), decimal.Decimal("1.50")],
        "tokens": pa.array([[], [4, 5]], pa.large_list(pa.int32())),
        "task": pa.array(["lift", "lift"]).dictionary_encode(),
        "when": pa.array([0, 1], pa.timestamp("s")),
        "__index_level_0__": [5, 9],
    }
    pq.write_table(pa.table(table), path)
    fields = {"info": {"optional": True}, "tokens": {"ragged": True}}
    *_, step = rows_of(imported(path, {"skipped": ("when",)}, fields=fields))[1]
    assert plain(step) == plain(
        {
            "info": {"lives": 0, "pose": {"xy": np.zeros(2)}},
            "grid": grid[1],
            "turned": grid[1].T,
            "price": 1.5,
            "tokens": np.array([4, 5], np.int32),
            "task": "lift",
        }
    )


def test_a_dataset_like_lerobots(path):
    images = np.random.default_rng(0).integers(0, 256, (5, 16, 16, 3), np.uint8)
    frames = [simplejpeg.encode_jpeg(image) for image in images]
    table = {
        "observation.image": [{"bytes": frame, "path": "frame.jpg"} for frame in frames],
        "observation.state": pa.array([[n, n] for n in range(5)], pa.list_(pa.float32())),
        "episode_index": [0, 0, 0, 1, 1],
        "frame_index": [0, 1, 2, 0, 1],
        "next.done": [False, True, True, False, True],
    }
    pq.write_table(pa.table(table), path)
    fields = {"observation.image": {"compress": "jpeg"}, "frame_index": {"dtype": "int16"}}
    keys = {"episode": "episode_index", "step": "frame_index"}
    with told(r"roles: \{done: next.done\}"):
        batch = next(imported(path, keys, item="episode", fields=fields).scan())
    assert list(batch) == ["observation.image", "observation.state", "frame_index", "next.done"]
    assert batch.lengths.tolist() == [3, 2]
    assert (batch["observation.image"] == [simplejpeg.decode_jpeg(f) for f in frames]).all()

    buffer = rm.Buffer(capacity=10, item="episode", roles={"done": "next.done"})
    (warning,) = import_(buffer, path, **keys).warnings
    assert "true 1 times before an episode's last row" in warning and len(buffer) == 3


def test_a_large_value_that_is_repeated_is_read_a_few_rows_at_a_time(path):
    pq.write_table(pa.table({"prompt": ["a" * 100_000] * 400}), path)
    assert pq.read_metadata(path).row_group(0).total_byte_size < 500_000
    assert source.Source(str(path)).chunk_rows(["prompt"]) <= source.CHUNK_BYTES // 100_000


def test_a_writers_doubts_are_passed_on(path):
    table = as_table(some_episodes()).drop_columns("step").rename_columns({"episode": "traj_id"})
    pq.write_table(table, path)
    with told("'traj_id' marks the start of an episode"):
        imported(path, n_step=2)


# --- Refusals, and what an import says ---


def with_last(table, name, value):
    return replaced(table, name, [*table[name].to_pylist()[:-1], value])


BAD_FILES = {
    "no column 'reward'|needs a field 'reward'": lambda t: t.drop_columns("reward"),
    "'reward': it is str": lambda t: replaced(t, "reward", ["1"] * len(t)),
    "'reward': it has nulls. .* optional: true": lambda t: with_last(t, "reward", None),
    "'obs': it has nulls inside": lambda t: with_last(t, "obs", [1, None, 3]),
    "'obs': it.* ragged: true": lambda t: with_last(t, "obs", [1, 2]),
    "'terminated'.* 2 does not fit": lambda t: replaced(t, "terminated", [0] * (len(t) - 1) + [2]),
    "'when': it is date32.* --skip": lambda t: t.append_column(
        "when", t["step"].cast("int32").cast("date32")
    ),
    "'tags': it is list<.*string": lambda t: t.append_column("tags", pa.array([[["a"]]] * len(t))),
    "two columns named 'obs'": lambda t: t.append_column("obs", t["obs"]),
    "'episode' has nulls": lambda t: with_last(t, "episode", None),
    "'episode' must have one number or text": lambda t: replaced(
        t, "episode", t["obs"].to_pylist()
    ),
    "'step' must count .* it has 0.5": lambda t: with_last(t, "step", 0.5),
    "'step' must count .* it is large_string": lambda t: replaced(t, "step", ["1"] * len(t)),
    "two rows have the 'episode' 3 and the 'step' 1": lambda t: with_last(t, "step", 1),
    "two rows have the 'step' 0.* --episode": lambda t: t.drop_columns("episode"),
    "no column 'episode' and no flag|no column 'terminated'": lambda t: t.drop_columns(
        ["episode", "step", "terminated"]
    ),
    "metadata 'replaymesh' is damaged": lambda t: t.replace_schema_metadata({"replaymesh": "{"}),
    "format version 2": lambda t: t.replace_schema_metadata({"replaymesh": '{"version": 2}'}),
}


def assert_refused(buffer, path, cause, **choices):
    before = items_of(buffer), buffer.stats().inserted, buffer._table.layout
    with pytest.raises(rm.InvalidInput, match=f"^cannot import {path}: .*({cause})"):
        import_(buffer, path, **choices)
    assert (items_of(buffer), buffer.stats().inserted, buffer._table.layout) == before


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_by_name_and_changes_nothing(cause, path, small_chunks):
    pq.write_table(BAD_FILES[cause](as_table(some_episodes())), path)
    assert_refused(rm.Buffer(capacity=100, n_step=2), path, cause)
    assert_refused(written(some_episodes([2]), n_step=2), path, cause)


def test_columns_must_be_the_tables_fields(path):
    table, buffer = as_table(some_episodes()), written(some_episodes([2]))
    pq.write_table(table.append_column("extra", table["step"]), path)
    assert_refused(buffer, path, "a column 'extra'.* --skip extra")
    assert_refused(buffer, path, "no column 'extr' for --skip: did you mean", skipped=("extr",))
    assert_refused(buffer, path, "no column 'ep' for --episode", episode="ep")
    assert import_(buffer, path, skipped=("extra",)).items == 29
    pq.write_table(replaced(table, "obs", [[1.0] * 4] * len(table)), path)
    assert_refused(buffer, path, r"'obs': it has lists of \[4\], and the field is float32\[3\]")


def test_an_exported_file_that_has_been_changed_is_refused(path):
    export(written(some_episodes()), path)
    table, buffer = pq.read_table(path), rm.Buffer(capacity=100)
    pq.write_table(replaced(table, "obs", ["a"] * len(table)), path)
    assert_refused(buffer, path, "'obs': it is str")
    pq.write_table(table.drop_columns("episode"), path)
    assert_refused(buffer, path, "no column 'episode'")
    pq.write_table(table.drop_columns("obs"), path)
    assert_refused(buffer, path, "no column 'obs', which it was exported with")
    assert import_(buffer, path, skipped=("obs",)).items == 29


@pytest.mark.parametrize("bad", [("reward", None), ("obs", [1, 2]), ("terminated", 2)])
def test_a_refusal_names_the_row_as_its_file_counts_it(bad, tmp_path, small_chunks):
    table = as_table(some_episodes())
    table = replaced(table, "terminated", table["terminated"].cast("int64"))
    rows = np.argsort(table["step"], kind="stable")
    pq.write_table(table.take(rows[:10]), tmp_path / "a.parquet")
    pq.write_table(with_last(table.take(rows[10:]), *bad), tmp_path / "b.parquet")
    assert_refused(rm.Buffer(capacity=100), tmp_path, f"row 18 of b.parquet: .*'{bad[0]}'")


def test_exports_of_different_tables_are_not_read_by_one_note(tmp_path):
    export(written([{"x": np.ones(2, np.float16)}]), tmp_path / "a.parquet")
    export(written([{"x": np.full(2, 1 / 3, np.float32)}]), tmp_path / "b.parquet")
    assert_refused(rm.Buffer(capacity=9), tmp_path, "a.parquet and b.parquet .* 'x' is one float16")
    export(written([{"x": np.ones(2, np.float16)}], **SEQUENCES), tmp_path / "b.parquet")
    assert len(imported(tmp_path)) == 4


def test_a_file_that_is_replaced_between_the_two_readings_is_not_written(path):
    export(written(some_episodes()), path)
    buffer, other = rm.Buffer(capacity=100, n_step=2), written(some_episodes([20, 20]))
    with pytest.raises(rm.Error, match="it has changed since the import began"):
        _parquet.import_steps(
            path, buffer._table, _parquet.Choices(), 60, lambda *_: export(other, path)
        )
    assert len(buffer) == 0


@pytest.mark.parametrize("failure", [KeyboardInterrupt, rm.InvalidInput, rm.Timeout])
def test_an_import_that_stops_says_what_it_has_stored(path, small_chunks, caplog, failure):
    pq.write_table(pa.table({"x": np.arange(30)}), path)
    buffer = rm.Buffer(capacity=100)

    def fail(is_checking, done, total):
        if not is_checking and done == 14:
            raise failure("stop")

    with pytest.raises((rm.Error, KeyboardInterrupt)) as caught:
        _parquet.import_steps(path, buffer._table, _parquet.Choices(), 60, fail)
    assert caught.type is (rm.Error if failure is rm.InvalidInput else failure)
    assert "given the first 14 of the 30 items" in f"{caught.value}{caplog.text}"
    assert column(buffer, "x") == list(range(14))


def test_an_interrupted_import_counts_the_write_that_was_under_way(
    path, small_chunks, buffer_on, caplog, monkeypatch
):
    pq.write_table(pa.table({"x": np.arange(30)}), path)
    buffer, advance = buffer_on(2, capacity=100), ImportOutbox.advance

    def interrupt_once(delivery):
        is_busy = advance(delivery)
        if delivery.stored and delivery.unanswered_items():
            monkeypatch.setattr(ImportOutbox, "advance", advance)
            raise KeyboardInterrupt
        return is_busy

    monkeypatch.setattr(ImportOutbox, "advance", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        import_(buffer, path)
    stored = sorted(column(buffer, "x"))
    assert 7 < len(stored) <= 14 and stored == list(range(len(stored)))
    assert f"given the first {len(stored)} of the 30 items" in caplog.text


def test_a_damaged_file_is_refused(path, small_chunks):
    buffer = rm.Buffer(capacity=100)
    assert_refused(buffer, path, "No such file")
    assert_refused(buffer, path.parent, "no file whose name ends in .parquet")
    export(written(some_episodes()), path)
    whole = path.read_bytes()
    chunk = pq.read_metadata(path).row_group(2).column(2)
    place = chunk.data_page_offset + chunk.total_compressed_size - 1
    for data in (b"", whole[:-9], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
        path.write_bytes(data)
        assert_refused(buffer, path, "not Parquet, or is damaged")


def test_an_import_says_what_it_dropped_and_evicted(path, any_buffer):
    pq.write_table(as_table(some_episodes()), path)
    buffer = any_buffer(capacity=6, boundary="drop", **SEQUENCES)
    result = import_(buffer, path)
    assert (result.steps, result.episodes, result.items, len(buffer)) == (26, 3, 10, 6)
    dropped, evicted = result.warnings
    assert dropped.startswith("3 of the 29 steps were dropped")
    assert "evicted 4 items" in evicted and "capacity is 6" in evicted


def test_long_items_of_large_steps_are_checked_many_at_a_time(path, monkeypatch):
    export(written([{"frame": np.zeros((60, 1 << 17), np.uint8)}]), path)
    feed, pieces = _store.StepMerge.feed, []
    monkeypatch.setattr(_store.StepMerge, "feed", lambda *given: pieces.append(feed(*given)))
    assert len(imported(path, item="sequence", length=40, stride=1)) == 21
    assert len(pieces) <= 3


def test_an_import_waits_for_no_sampler(path, any_buffer):
    pq.write_table(as_table(some_episodes([3000])), path)
    assert import_(any_buffer(capacity=5000, samples_per_insert=8, tolerance=8), path).items == 3000
    queue = any_buffer(capacity=3000, max_times_sampled=1, when_full="block")
    assert import_(queue, path).items == len(queue) == 3000
    with pytest.raises(rm.InvalidInput, match=r"3,000 items.* room for 0, and whenFull is block"):
        import_(queue, path)
