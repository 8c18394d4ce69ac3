"""Volumes that an earlier buffer has left, and the objects of a cluster that was restored."""

import json

import pytest

from tests.cluster.cluster import CHILD_KINDS, Buffer, eventually, follow

STORED = {"storage": {"size": "1Gi"}}


def earlier_buffer(namespace, shards, items):
    first = namespace.buffer(shards=shards, **STORED).settled()
    first.python(f"""
        with rm.connect() as buffer:
            for part in np.array_split(np.arange({items}), 30):
                with buffer.writer() as writer:
                    writer.extend({{"number": part}})
    """)
    assert all(shard["items"] for shard in first.counted(items).status()["holdings"])
    first.delete()


def test_all_volumes_are_adopted_and_old_data_never_returns(namespace):
    earlier_buffer(namespace, 3, 900)
    buffer = namespace.buffer(shards=2, storage={"size": "1Gi", "whenDeleted": "Delete"})
    message = buffer.warned("Ready", "VolumeRefused")
    assert buffer.owned("pods") == []
    assert not any("ownerReferences" in claim["metadata"] for claim in buffer.owned("pvc"))
    follow(message, "annotate")
    assert (buffer.settled().size(), len(buffer.owned("pvc"))) == (900, 2)

    buffer.python("rm.connect().clear()")
    buffer.scale(3)
    assert buffer.settled().size() == 0

    # The test cluster's volumes cannot grow; elsewhere the claim takes the new size.
    buffer.edit(storage={"size": "2Gi"})

    def grown_or_explained():
        size = buffer.owned("pvc")[0]["spec"]["resources"]["requests"]["storage"]
        return size == "2Gi" or buffer.events().get("VolumeNotResized") == "Warning"

    eventually(grown_or_explained, "the volume to grow, or a warning")
    if "VolumeNotResized" in buffer.events():
        buffer.edit(storage={"size": "1Gi"})
        buffer.settled()
    namespace.kubectl("delete", "rb/replay")
    eventually(lambda: not buffer.owned("pvc"), "the volumes to go with their buffer")


def test_an_adoption_that_lacks_a_volume_is_refused(namespace):
    earlier_buffer(namespace, 2, 600)
    namespace.kubectl("delete", "pvc", "data-replay-1")
    buffer = namespace.buffer(**STORED)
    follow(buffer.wait_for("Ready", "VolumeRefused"), "annotate")
    eventually(lambda: "data-replay-1 is missing" in buffer.condition("Ready")["message"], "it")
    follow(buffer.condition("Ready")["message"], "annotate")
    assert 0 < buffer.settled().size() < 600


@pytest.mark.parametrize(("verb", "has_items"), [("annotate", True), ("delete", False)])
def test_a_shard_refuses_old_data_that_its_claim_does_not_show(namespace, verb, has_items):
    earlier_buffer(namespace, 1, 30)
    namespace.kubectl("annotate", "pvc", "data-replay-0", "replaymesh.dev/data-uid-")
    buffer = namespace.buffer(**STORED)
    follow(buffer.wait_for("Ready", "VolumeRefused"), verb)
    assert buffer.settled().size() == 30 * has_items


def test_advice_about_old_volumes_harms_no_working_shard(namespace):
    earlier_buffer(namespace, 2, 600)
    refused = namespace.buffer(**STORED)
    advice = refused.wait_for("Ready", "VolumeRefused")
    assert "pvc data-replay-0 data-replay-1`" in advice
    namespace.kubectl("delete", "pvc", "data-replay-0")
    buffer = Buffer(namespace, "replay").settled()
    buffer.fill(10)
    processes = buffer.processes()

    buffer.scale(2)
    message = buffer.warned("Settled", "VolumeRefused")
    assert "annotate" not in message and "data-replay-0" not in message
    follow(advice, "annotate")  # Too late, and so without effect.
    buffer.edit(tables=[{"capacity": 500}])
    follow(buffer.wait_for("Settled", "VolumeRefused"), "delete")
    assert (buffer.settled().status()["shards"], buffer.size()) == (2, 10)
    assert buffer.processes().items() >= processes.items()


def test_what_velero_restores_is_adopted(namespace):
    buffer = namespace.buffer(shards=2, **STORED).settled()
    buffer.fill(100)
    saved = [*buffer.owned(CHILD_KINDS), buffer.get()]
    token = namespace.secret("replay-connection")
    buffer.delete()

    # It strips the status and all but these parts of the metadata, so the resource has a new UID.
    for each in saved:
        kept = ("name", "labels", "annotations")
        each["metadata"] = {key: each["metadata"].get(key) for key in kept}
        each.pop("status", None)
        namespace.kubectl("create", "-f", "-", stdin=json.dumps(each))
    restored = Buffer(namespace, "replay").settled()
    assert (restored.size(), namespace.secret("replay-connection")) == (100, token)
    owners = {
        child["metadata"]["ownerReferences"][0]["uid"] for child in restored.owned(CHILD_KINDS)
    }
    assert owners == {restored.get()["metadata"]["uid"]}
    assert "Warning" not in restored.events().values()
