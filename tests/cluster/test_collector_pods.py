"""The collector with `replaymesh worker` pods, one of which is deleted in mid-episode."""

import concurrent.futures

from tests.cluster.cluster import ROOT, eventually, pod_spec

GRID = (ROOT / "tests" / "collect" / "grid.py").read_text()
TABLES = [
    {"name": "replay", "capacity": 10_000},
    {
        "name": "collector",
        "capacity": 256,
        "sampler": "fifo",
        "maxTimesSampled": 1,
        "whenFull": "block",
    },
]
CALLER = """
from replaymesh.collect import Collector

replay = rm.connect(table="replay")
queue = replay.table("collector")
with Collector(queue=queue, workers=2, max_episode_steps=16, buffer=replay) as collector:
    collector.set_parameters(POLICY)
    collector.set_task({"step_seconds": 0.015})  # So that each worker's share takes 8 s.
    episodes = collector.collect_steps(1000, timeout=90)
assert_walked_to_the_goal(episodes, 168)
print(len(replay))
"""


def test_episodes_are_whole_and_stored_once_although_a_pod_is_deleted(namespace):
    buffer = namespace.buffer(shards=2, tables=TABLES).settled()
    pod = pod_spec(
        ["replaymesh", "worker", "grid:factory"],
        "replay-connection",
        workingDir="/code",
        volumeMounts=[{"name": "code", "mountPath": "/code"}],
    )
    pod["volumes"] = [{"name": "code", "configMap": {"name": "grid"}}]
    labels = {"app": "worker"}
    namespace.apply(
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "grid"},
            "data": {"grid.py": GRID},
        },
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "workers"},
            "spec": {
                "replicas": 2,
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        },
    )
    namespace.kubectl("rollout", "status", "deployment/workers", "--timeout=90s")
    victim = namespace.find("pods", "-l", "app=worker")[0]["metadata"]["name"]

    with concurrent.futures.ThreadPoolExecutor() as threads:
        stored = threads.submit(buffer.python, GRID + CALLER)
        eventually(
            lambda: stored.done() or "stepping slowly" in namespace.kubectl("logs", victim),
            "the pod to play",
        )
        namespace.kubectl("delete", "pod", victim, "--wait=false")
        assert int(stored.result()) == 168 * 6

    # Seeds 0 and 1 are the first two workers'. A higher one shows that work was handed on.
    logs = namespace.kubectl("logs", "-l", "app=worker", "--tail=-1", "--ignore-errors")
    assert "with seed 2" in logs or "with seed 3" in logs
