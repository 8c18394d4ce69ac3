"""Scheduled backups to a real S3 server and to a claim, and buffers that start from them."""

import pytest

from tests.cluster.cluster import eventually, follow, operator_pods
from tests.cluster.traffic import Traffic
from tests.objects.seaweedfs import seaweedfs

TABLES = [{"capacity": 100_000}, {"name": "demos", "capacity": 500, "alpha": 1}]
PREFILL = 2000
NEVER = "0 0 30 2 *"
FILL = """
    with rm.connect(table="demos") as demos:
        demos.extend({"number": np.arange(200)}, priorities=1.0 + np.arange(200))
        demos.publish("weights", {"w": np.arange(100_000)}, version=7)
"""
CHECK = f"""
    with rm.connect() as replay, rm.connect(table="demos") as demos:
        numbers = np.concatenate([batch["number"] for batch in replay.scan(8192)])
        assert len(set(numbers)) == len(numbers) and set(numbers) >= set(range({PREFILL}))
        batches = list(demos.scan(1000))
        assert sorted(n for batch in batches for n in batch["number"]) == list(range(200))
        for batch in batches:
            np.testing.assert_allclose(batch.priorities, 1.0 + batch["number"])
        weights = replay.fetch("weights")
        assert weights.version == 7 and (weights.value["w"] == np.arange(100_000)).all()
        print(len(numbers) + 200)
"""


def make_claim(namespace):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "spec": spec}
    namespace.apply(claim | {"metadata": {"name": "backups"}})
    return {"claimName": "backups", "path": "runs/$(HOME) 1"}


def make_secret(namespace, variables):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3-keys"}}
    namespace.apply(secret | {"stringData": variables})
    return {"url": "s3://backups/pong", "secretName": "s3-keys"}


@pytest.fixture
def s3():
    """On the node's address, which pods reach."""
    with seaweedfs(operator_pods()[0]["status"]["hostIP"]) as server:
        yield server


def back_up_and_clone(namespace, location):
    source = namespace.buffer(shards=2, tables=TABLES).settled()
    source.python(FILL)
    with Traffic(source, prefill=PREFILL) as traffic:
        source.edit(backup={"schedule": "* * * * *", **location})
        eventually(lambda: source.status().get("lastBackup"), "a backup", 180)
        source.edit(backup={"schedule": NEVER})
        traffic.lost_nothing()

    def have_ended():
        return not any(job["status"].get("active") for job in source.owned("jobs"))

    eventually(lambda: source.settled() and have_ended(), "the last backup")
    backup = source.status()["lastBackup"]
    assert backup["items"] > PREFILL + 200 and backup["topics"] == 1
    assert source.events()["BackedUp"] == "Normal"
    assert source.metric("last_backup_timestamp_seconds") > 0

    stored = {"storage": {"size": "1Gi"}, "initFrom": location}
    clone = namespace.buffer("clone", shards=3, tables=TABLES, **stored)
    clone.wait_for("Ready", "Serving", 180)
    loaded = clone.status()["initFrom"]
    assert (loaded["phase"], loaded["location"]) == ("Loaded", backup["location"])
    assert int(clone.python(CHECK)) == loaded["items"] == backup["items"]
    return source, clone


def test_a_claim_takes_backups_and_its_clone_is_loaded_only_once(namespace):
    source, clone = back_up_and_clone(namespace, make_claim(namespace))
    assert clone.status()["initFrom"]["location"].startswith("backups:/runs/$(HOME) 1/replay-2")

    # A backup that cannot start makes way for one under corrected settings.
    source.edit(backup={"claimName": "misspelt"})
    source.settled()
    namespace.kubectl("create", "job", "by-hand", "--from=cronjob/replay")
    message = source.wait_for("Degraded", "BackupFailed")
    assert '"misspelt" not found' in message
    source.edit(backup={"claimName": "backups"})
    eventually(lambda: not namespace.get("job", "by-hand"), "the stuck backup to go")
    follow(message, "create job")
    source.wait_for("Degraded", "Healthy")

    clone.python("rm.connect().clear()")
    processes = clone.processes()
    namespace.patch("rb", "clone", [{"op": "remove", "path": "/status"}], "--subresource=status")
    clone.annotate("restart", "now")
    assert clone.restarted(processes).size() == 0
    assert clone.status()["initFrom"] == {"phase": "Skipped"}


@pytest.mark.node
def test_s3_takes_backups_and_one_that_fails_leaves_the_earlier_whole(namespace, s3):
    source, clone = back_up_and_clone(namespace, make_secret(namespace, s3.variables))
    clone.delete()
    earlier = s3.keys()

    make_secret(namespace, s3.variables | {"AWS_SECRET_ACCESS_KEY": "mistaken-key"})
    source.edit(backup={"keep": 1})
    source.settled()
    namespace.kubectl("create", "job", "by-hand", "--from=cronjob/replay")
    message = source.warned("Degraded", "BackupFailed")
    eventually(lambda: source.metric("backup_failed") == 1, "the metric")
    assert s3.keys() == earlier
    namespace.kubectl("delete", "job", "by-hand")

    make_secret(namespace, s3.variables)
    follow(message, "create job")
    source.wait_for("Degraded", "Healthy")
    (key,) = s3.keys()
    assert source.status()["lastBackup"]["location"] == f"s3://backups/{key}" and key not in earlier
    public = namespace.kubectl("get", "rb,events,cronjobs,jobs,pods", "-ojson")
    assert not [key for key in (s3.access_key, s3.secret_key, "mistaken-key") if key in public]


@pytest.mark.node
def test_a_missing_or_damaged_archive_keeps_clients_out_and_says_why(namespace, s3):
    buffer = namespace.buffer(initFrom={"url": "s3://backups/pong", "secretName": "s3-keys"})
    assert 'secret "s3-keys" not found' in buffer.warned("Ready", "InitFromFailed")

    def says(cause):
        eventually(lambda: cause in buffer.condition("Ready")["message"], cause)
        assert namespace.get("secret", "replay-connection") is None

    make_secret(namespace, s3.variables)
    says("no archive there")
    s3.store().put("damaged.archive", b"ReplayMesh archive\n\2\0\0\0 and no more")
    buffer.edit(initFrom={"url": "s3://backups/damaged.archive"})
    says("it is damaged")
    buffer.edit(initFrom=None)
    assert buffer.settled().size() == 0
