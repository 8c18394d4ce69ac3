"""Each kind of trouble shows in a condition and an Event, with what to do about it."""

from tests.cluster.cluster import eventually


def shard_container(**settings):
    return {"spec": {"containers": [{"name": "shard", **settings}]}}


def warned(buffer, kind, reason):
    message = buffer.wait_for(kind, reason)
    eventually(lambda: buffer.events().get(reason) == "Warning", f"a {reason} Event")
    return message


def test_an_unschedulable_buffer_starts_once_it_is_made_smaller(namespace):
    buffer = namespace.buffer(memory="100Ti", shards=3)
    message = warned(buffer, "Ready", "Unschedulable")
    assert "Lower memory" in message and "Insufficient memory" in message
    buffer.edit(memory="192Mi", shards=1)
    assert buffer.settled().status()["readyShards"] == 1


def test_image_not_pulled(namespace):
    template = shard_container(image="localhost/absent:1", imagePullPolicy="Never")
    buffer = namespace.buffer(podTemplate=template)
    assert "localhost/absent:1" in warned(buffer, "Ready", "ImageNotPulled")


def test_oom_killed(namespace):
    # A shard stays within its memory, so something greedier takes its place.
    buffer = namespace.buffer(podTemplate=shard_container(command=["python", "-c", "b'x' * 2**29"]))
    assert "Raise memory" in warned(buffer, "Ready", "OOMKilled")
    buffer.wait_for("Degraded", "OOMKilled")


def test_volume_pending(namespace):
    buffer = namespace.buffer(storage={"size": "1Gi", "storageClassName": "absent"})
    assert "storageClassName" in warned(buffer, "Ready", "VolumePending")


def test_a_pod_template_that_the_server_rejects(namespace):
    buffer = namespace.buffer(podTemplate={"spec": {"nodeSelecter": {"pool": "cpu"}}})
    assert "nodeSelecter" in warned(buffer, "Ready", "Rejected")
    buffer.edit(podTemplate=shard_container(resources={"limits": {"memory": "1Gi"}}))
    assert "use spec.memory" in warned(buffer, "Settled", "InvalidSpec")


def test_a_scale_down_that_would_not_fit_is_refused(namespace):
    buffer = namespace.buffer(shards=2, memory="192Mi", tables=[{"capacity": 100_000}]).settled()
    buffer.python("""
        random = np.random.default_rng(0)
        with rm.connect() as buffer:
            while not buffer.stats().evicted:
                buffer.extend({"obs": random.random((256, 2048))})
    """)
    size = buffer.size()
    buffer.scale(1)
    assert "Raise memory" in warned(buffer, "Settled", "ScaleDownRefused")
    assert (buffer.status()["readyShards"], buffer.size()) == (2, size)

    buffer.edit(tables=[{"capacity": 100}])
    assert buffer.settled().status()["shards"] == 1
    assert buffer.size() == 100


def test_a_restore_shows_its_progress_and_trips_no_probe(namespace):
    tables = [{"capacity": 10**7}]
    buffer = namespace.buffer(memory="1Gi", storage={"size": "2Gi"}, tables=tables).settled()
    buffer.python("""
        with rm.connect() as buffer, buffer.writer() as writer:
            for _ in range(20):
                writer.extend({"number": np.arange(100_000), "obs": np.ones((100_000, 4))})
    """)
    before = buffer.processes()
    # With little CPU, the restore takes long enough to be seen.
    buffer.edit(podTemplate=shard_container(resources={"limits": {"cpu": "100m"}}))
    assert buffer.restarted(before).status()["items"] == 2_000_000
    told = namespace.find("events", "--field-selector", "reason=Restoring")
    assert told and "% done" in told[0]["message"]
    assert buffer.owned("pods")[0]["status"]["containerStatuses"][0]["restartCount"] == 0
