"""`compress: jpeg`, against a lossless table that is given what the bare library decodes."""

import collections
import pickle

import numpy as np
import pytest
import simplejpeg

import replaymesh as rm
from replaymesh.model import jpeg
from replaymesh.session.scanner import Scanner
from tests.contract.helpers import assert_same_array, in_thread, only_batch, still_waiting
from tests.contract.images import after_jpeg, all_after_jpeg, encoded, frames, with_size

JPEG = {"compress": "jpeg"}
SHAPES = [(16, 24, 3), (3, 16, 24), (16, 24), (16, 24, 1), (1, 16, 24), (3, 17, 5), (1, 1, 3)]
#: A table's settings, and those of `obs`.
KINDS = {
    "steps": ({}, {}),
    "n-step stacks": ({"n_step": 3}, {"stack": 4}),
    "optional stacks": ({"n_step": 2}, {"stack": 2, "optional": True}),
    "padded sequences": ({"item": "sequence", "length": 5, "stride": 2}, {"stack": 2}),
    "crossing sequences": ({"item": "sequence", "length": 4, "boundary": "cross"}, {}),
    "first of sequences": ({"item": "sequence", "length": 3}, {"at": "first"}),
    "episodes": ({"item": "episode"}, {"stack": 3}),
}


@pytest.fixture
def calls(monkeypatch):
    """How often the library has encoded and decoded."""
    made = []

    def count(name):
        real = getattr(simplejpeg, f"{name}_jpeg")
        monkeypatch.setattr(
            simplejpeg, f"{name}_jpeg", lambda *a, **k: made.append(name) or real(*a, **k)
        )

    def take():
        counts = collections.Counter(made)
        made.clear()
        return counts["encode"], counts["decode"]

    count("encode")
    count("decode")
    return take


def episode(images, first=0):
    count = len(images) - 1
    return {
        "x": first + np.arange(count),
        "obs": images[:-1],
        "next_obs": images[1:],
        "reward": np.ones(count, np.float32),
        "terminated": np.arange(count) == count - 1,
    }


def assert_same_items(buffer, model):
    got, wanted = ({only["x"].flat[0]: only for only in each.scan(1)} for each in (buffer, model))
    assert got.keys() == wanted.keys()
    for x, item in wanted.items():
        for name in ("obs", "next_obs"):
            assert_same_array(got[x][name], item[name])


@pytest.mark.parametrize("kind", KINDS)
def test_items_are_those_of_a_lossless_table_of_decoded_frames(any_buffer, kind):
    settings, field = KINDS[kind]
    shape = SHAPES[list(KINDS).index(kind) % 3]
    buffer = any_buffer(capacity=300, fields={"obs": field | JPEG}, **settings)
    model = rm.Buffer(capacity=300, fields={"obs": field}, **settings)
    for number, length in enumerate([9, 1, 14, 4]):
        images = frames(length + 1, shape, number)
        for table, given in ((buffer, images), (model, all_after_jpeg(images))):
            given = list(given)
            if field.get("optional") and length > 5:
                given[2] = given[5] = None
            steps = episode(given, 100 * number)
            if number % 2:
                table.extend(steps)
            for row in range(0 if number % 2 else length):
                table.add({name: values[row] for name, values in steps.items()})
    buffer.flush()
    assert_same_items(buffer, model)

    # Fresh memory is often zero already, and used memory shows what is left unwritten.
    by_x = {only["x"].flat[0]: only.ids[0] for only in model.scan(1)}
    for batch, _ in zip(buffer.batches(200), range(3), strict=False):
        firsts = batch.padded()["x"].reshape(200, -1)[:, 0]
        wanted = model.get([by_x[x] for x in firsts])
        for name in ("obs", "next_obs"):
            assert_same_array(batch[name], wanted[name])
            batch[name][...] = 7
    assert_same_array(buffer.get(batch.ids, fields=["next_obs"])["next_obs"], wanted["next_obs"])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_order_of_channels_and_its_quality(shape):
    fields = {"a": JPEG, "b": JPEG | {"quality": 30}, "b.exact": {"compress": False}}
    buffer, images = rm.Buffer(capacity=9, fields=fields), frames(3, shape)
    buffer.extend({"a": images, "b": {"cam": np.asfortranarray(images), "exact": images}})
    batch = only_batch(buffer)
    assert_same_array(batch["a"], all_after_jpeg(images))
    assert_same_array(batch["b"]["cam"], all_after_jpeg(images, 30))
    assert_same_array(batch["b"]["exact"], images)


def test_a_next_field_may_differ_from_its_twin_unless_they_are_stacked():
    images = frames(4)
    buffer = rm.Buffer(capacity=9, fields={"next_obs": JPEG})
    buffer.extend(episode(images))
    assert_same_array(only_batch(buffer)["obs"], images[:-1])
    assert_same_array(only_batch(buffer)["next_obs"], all_after_jpeg(images[1:]))
    with pytest.raises(rm.InvalidInput, match="both it and 'obs' must have compress: jpeg"):
        rm.Buffer(capacity=9, fields={"obs": {"stack": 2}, "next_obs": JPEG}).extend(
            episode(images)
        )


# --- Once ---


def test_a_writer_encodes_a_frame_once_though_the_caller_reuses_its_arrays(new_buffer, calls):
    buffer, images = new_buffer(capacity=99, fields={"obs": JPEG}), frames(31)
    obs, next_obs = np.empty_like(images[:2])
    for x in range(10):
        obs[:], next_obs[:] = images[x : x + 2]
        buffer.add({"x": x, "obs": obs, "next_obs": next_obs})
    for x in (10, 20):
        steps = episode(images[x : x + 11], x)
        buffer.extend({name: steps[name] for name in ("x", "obs", "next_obs")})
    assert calls() == (31, 0)
    batch = only_batch(buffer)
    assert calls() == (0, 31)
    assert_same_array(batch["obs"], all_after_jpeg(images[:-1]))
    assert_same_array(batch["next_obs"], all_after_jpeg(images[1:]))


@pytest.mark.parametrize("times", [None, 3])
def test_each_environment_goes_on_from_its_last_unmasked_step(times, calls):
    envs, rng = 3, np.random.default_rng(0)
    images = frames(envs * 40).reshape(envs, 40, 16, 24, 3)
    buffer = rm.Buffer(capacity=999, fields={"obs": JPEG})
    counts, each = np.zeros(envs, int), np.arange(envs)
    with buffer.writer(num_envs=envs) as writer:
        for call in range(12):
            masks = rng.random((times or 1, envs)) < 0.6
            at = counts + np.cumsum(masks, axis=0) - masks
            steps = {"x": 40 * each + at, "obs": images[each, at], "next_obs": images[each, at + 1]}
            steps["obs"][~masks] = frames((~masks).sum(), seed=1 + call)
            counts += masks.sum(axis=0)
            if times:
                writer.extend(steps, mask=masks)
            else:
                writer.add({name: values[0] for name, values in steps.items()}, mask=masks[0])
    assert calls() == (counts.sum() + envs, 0)
    batch, flat = only_batch(buffer), images.reshape(-1, 16, 24, 3)
    assert len(batch) == counts.sum()
    assert_same_array(batch["obs"], all_after_jpeg(flat[batch["x"]]))
    assert_same_array(batch["next_obs"], all_after_jpeg(flat[batch["x"] + 1]))


def test_a_call_that_waits_for_room_encodes_nothing_twice(calls):
    settings = {"capacity": 64, "sampler": "fifo", "max_times_sampled": 1, "when_full": "block"}
    buffer, images = rm.Buffer(fields={"obs": JPEG}, **settings), frames(300)
    writer = buffer.writer()
    writer.extend({"obs": images[:200]})
    waiting = in_thread(writer.extend, {"obs": images[200:]})
    assert still_waiting(waiting)
    taken = np.concatenate([buffer.sample(50)["obs"] for _ in range(6)])
    waiting.result(30)
    assert calls() == (300, 300)
    assert_same_array(taken, all_after_jpeg(images))


def test_a_batch_decodes_each_distinct_frame_once(any_buffer, calls):
    buffer = any_buffer(capacity=99, fields={"obs": JPEG | {"stack": 4}})
    buffer.extend(episode(frames(21)))
    buffer.flush()
    calls()
    assert len(set(buffer.sample(1000)["x"])) == 20
    assert calls() == (0, 21)
    buffer.sample(1000, fields=["x", "reward"])
    assert calls() == (0, 0)


def test_logs_resizes_archives_and_pickles_keep_the_first_encoding(tmp_path, calls):
    settings = {"capacity": 300, "n_step": 2}
    table = rm.Table(fields={"obs": JPEG | {"stack": 2}}, **settings)
    images, model = frames(101), rm.Buffer(fields={"obs": {"stack": 2}}, **settings)
    model.extend(episode(all_after_jpeg(images)))
    calls()
    with rm.serve([table], directory=tmp_path / "data") as server, server.connect() as buffer:
        buffer.extend(episode(images))
        buffer.flush()
        server.scale(2)
    with rm.serve([table], 2, directory=tmp_path / "data") as server, server.connect() as buffer:
        buffer.save(tmp_path / "saved")
    loaded = rm.Buffer(fields={"obs": JPEG | {"stack": 2, "quality": 20}}, **settings)
    loaded.load(tmp_path / "saved")
    copy = pickle.loads(pickle.dumps(loaded))
    assert calls() == (101, 0)
    assert_same_items(copy, model)

    model.save(tmp_path / "lossless")
    for buffer, name in ((model, "saved"), (loaded, "lossless")):
        with pytest.raises(rm.InvalidInput, match=r"'(next_)?obs' has compress: jpeg in only one"):
            buffer.load(tmp_path / name)
        assert len(buffer) == 100


# --- Frames that are JPEG already ---


def as_stored(buffer):
    with buffer._session.lock:
        scanner = Scanner(buffer._table, buffer._begin(60))
    (batch,) = scanner.batches(99, None, 60, decodes=False)
    return batch


@pytest.mark.parametrize(
    "container",
    [
        list,
        np.array,
        lambda given: np.array(given, object),
        lambda given: list(map(bytearray, given)),
        lambda given: list(map(memoryview, given)),
    ],
)
def test_jpeg_bytes_are_stored_unchanged(container, calls):
    images = frames(6)
    given = [encoded(image, 40) for image in images]
    buffer = rm.Buffer(capacity=9, item="sequence", length=6, fields={"obs": JPEG | {"stack": 2}})
    calls()
    buffer.extend(episode(container(given)))
    assert calls() == (0, 6)
    stored = as_stored(buffer)
    assert stored["next_obs"].tolist() == [[given[x : x + 2] for x in range(5)] + [[None, None]]]
    assert calls() == (0, 0)
    assert_same_array(only_batch(buffer)["next_obs"][0, :5, 1], all_after_jpeg(images[1:], 40))


@pytest.mark.parametrize("shape", SHAPES[:5], ids=str)
def test_the_declared_shape_or_else_the_header_gives_the_shape(shape):
    one, other = frames(2, shape)
    buffer = rm.Buffer(capacity=9, fields={"a": JPEG | {"shape": shape}, "b": JPEG})
    buffer.add({"a": encoded(one), "b": encoded(one)})
    buffer.add({"a": other, "b": encoded(other)})
    batch = only_batch(buffer)
    assert_same_array(batch["a"], [after_jpeg(one), after_jpeg(other)])
    assert batch["b"].shape == (2, 16, 24, 3 if 3 in shape else 1)


def test_an_optional_frame_that_the_first_step_lacks_needs_only_a_shape():
    buffer = rm.Buffer(capacity=9, fields={"cam": JPEG | {"optional": True, "shape": (8, 8)}})
    buffer.add({"x": 1})
    assert_same_array(only_batch(buffer)["cam"], np.zeros((1, 8, 8), np.uint8))
    with pytest.raises(rm.InvalidInput, match="'cam': the first step lacks it, so declare its sh"):
        rm.Buffer(capacity=9, fields={"cam": JPEG | {"optional": True}}).add({"x": 1})


# --- Refusals ---

FRAME = frames(1)[0]
GOOD = encoded(FRAME)
DAMAGED = {
    "empty": b"",
    "no image": b"\x89PNG\r\n\x1a\n" + bytes(40),
    "cut in the header": GOOD[:100],
    "cut in the data": GOOD[:-60],
    "smaller": encoded(FRAME[:8]),
    "transposed": encoded(FRAME.swapaxes(0, 1)),
    "grey": encoded(FRAME[..., 0]),
    "for print": simplejpeg.encode_jpeg(frames(1, (16, 24, 4))[0], colorspace="CMYK"),
    "claims less": with_size(GOOD, 8, 24),
    "claims more": with_size(GOOD, 32, 24),
    "claims 12 GB": with_size(GOOD, 65500, 65500),
    "claims nothing": with_size(GOOD, 0, 0),
}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"quality": 80}, "quality needs compress: jpeg"),
        (JPEG | {"quality": 0}, "quality must be at least 1"),
        (JPEG | {"quality": 0.9}, "quality must be a whole number"),
        ({"compress": "jpg"}, "auto, true, false or jpeg"),
        (JPEG | {"dtype": "float32"}, "uint8 images, not float32. Convert"),
        (JPEG | {"dtype": "bytes"}, "Declare no dtype"),
        (JPEG | {"ragged": True}, "cannot be used with ragged"),
        (JPEG | {"shape": [8, 8, 4]}, "alpha or depth"),
        (JPEG | {"shape": [8, 70_000]}, "1 to 65500 pixels"),
    ],
)
def test_settings_that_cannot_work_are_refused(field, message):
    with pytest.raises(rm.InvalidInput, match=f"field 'obs': .*{message}"):
        rm.Table(capacity=1, fields={"obs": field})


@pytest.mark.parametrize(
    ("frame", "at_first", "later"),
    [
        (FRAME / 255, "not float64. Convert them to uint8", None),
        (FRAME.astype(np.uint16), "not uint16.*compress: true", None),
        (FRAME > 9, "not bool", None),
        (frames(1, (16, 24, 4))[0], "alpha or depth", "resize or transpose"),
        (frames(2), "num_envs for environments", r"writer\(num_envs=2\)"),
        (np.frombuffer(GOOD, np.uint8), "JPEG as bytes", "pass it as bytes"),
        (np.zeros((0, 8), np.uint8), "1 to 65500 pixels", "one size"),
        ("frame.jpg", "pass its bytes", None),
        (None, "optional: true", None),
        (DAMAGED["no image"], "no JPEG that it can take", None),
        (DAMAGED["cut in the data"], "Pass a whole JPEG file", None),
    ],
    ids=range(11),
)
def test_a_wrong_frame_is_refused_with_the_cure(frame, at_first, later):
    buffer = rm.Buffer(capacity=9, fields={"cam": JPEG})
    with pytest.raises(rm.InvalidInput, match=f"'cam'.*{at_first}"):
        buffer.add({"x": 0, "cam": frame})
    buffer.add({"x": 1, "cam": FRAME.tolist()})
    with pytest.raises(rm.InvalidInput, match=f"'cam'.*{later or at_first}"):
        buffer.add({"x": 2, "cam": frame})
    with pytest.raises(rm.InvalidInput, match="'cam'"):
        buffer.extend({"x": [3, 4], "cam": [FRAME, frame]})
    assert_same_array(only_batch(buffer)["cam"], [after_jpeg(FRAME)])


@pytest.mark.parametrize("damage", DAMAGED)
def test_damaged_bytes_are_refused_by_a_writer_and_named_by_a_learner(
    buffer_on, damage, monkeypatch
):
    buffer = buffer_on(0, capacity=99, fields={"cam": JPEG})
    buffer.extend({"x": np.arange(40), "cam": frames(40)})
    steps = {"x": [40, 41], "cam": [GOOD, DAMAGED[damage]]}
    with pytest.raises(rm.InvalidInput, match="'cam' at position 1: its bytes are no JPEG"):
        buffer.extend(steps)
    assert len(buffer) == 40

    with monkeypatch.context() as faulty_writer:
        faulty_writer.setattr(jpeg.Format, "decode", lambda *_: None)
        buffer.extend(steps)
    bad = next(buffer.scan(fields=["x"])).ids[-1]
    for read in (lambda: only_batch(buffer), lambda: next(buffer.batches(2000, prefetch=2))):
        with pytest.raises(rm.ProtocolError, match=f"field 'cam' of item {bad} has a damaged"):
            read()
    with pytest.raises(rm.ProtocolError, match=f"table 0 of the mix .* of item {bad} has"):
        rm.Mix([buffer]).sample(2000)
    with pytest.raises(rm.ProtocolError, match=r"'cam' has a damaged .*scan\(\) names") as caught:
        list(buffer.steps())
    assert "delete" not in str(caught.value)
    buffer.delete([bad])
    assert_same_array(only_batch(buffer)["cam"][-1], after_jpeg(FRAME))


def test_any_changed_byte_gives_an_error_or_fills_the_whole_frame():
    rng, format, outcomes = np.random.default_rng(0), jpeg.Format(FRAME.shape), set()
    for at in list(range(len(GOOD))) * 3:
        data = bytearray(GOOD)
        data[at] = rng.integers(256)
        into = np.stack([np.zeros(FRAME.size, np.uint8), np.full(FRAME.size, 255, np.uint8)])
        try:
            for place in into:
                format.decode(bytes(data), place)
        except ValueError:
            outcomes.add("refused")
        else:
            outcomes.add("decoded")
            assert_same_array(*into)
    assert outcomes == {"refused", "decoded"}


@pytest.mark.parametrize("name", ["done", "policy_version", "terminated"])
def test_a_field_with_a_role_cannot_be_jpeg(name):
    with pytest.raises(rm.InvalidInput, match=name):
        rm.Buffer(capacity=9, fields={name: JPEG}).add({name: np.ones((1, 1), np.uint8)})
