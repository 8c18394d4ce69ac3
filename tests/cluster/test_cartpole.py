"""The example, from `kubectl apply` to a learnt policy."""

import re

from tests.cluster.cluster import CHILD_KINDS, IMAGE, ROOT, Buffer, eventually


def test_cartpole_learns_in_pods_that_know_only_the_secret(namespace):
    for path in sorted((ROOT / "examples" / "kubernetes").glob("*.yaml")):
        text = re.sub(r"image: \S+", f"image: {IMAGE}", path.read_text())
        namespace.kubectl("apply", "-f", "-", stdin=text)
    namespace.kubectl("wait", "--for=condition=Ready", "rb/cartpole", "--timeout=120s")
    buffer = Buffer(namespace, "cartpole")
    status = buffer.status()
    assert status["address"] == f"cartpole.{namespace.name}.svc:7450"
    assert status["endpoints"] == [f"cartpole-{n}.{status['address']}" for n in (0, 1)]
    assert status["readyShards"] == 2

    def ended():
        job = namespace.get("job", "cartpole-learner")["status"]
        return job if job.get("succeeded") or job.get("failed") else None

    job = eventually(ended, "the learner to end", 360)
    log = namespace.kubectl("logs", "job/cartpole-learner")
    assert job.get("succeeded") and "Learnt:" in log, log
    eventually(lambda: buffer.status()["tables"][0]["size"] >= 2000, "the next count", 30)

    assert len(buffer.owned(f"{CHILD_KINDS},pods")) == 9
    namespace.kubectl("delete", "rb/cartpole")
    eventually(lambda: not buffer.owned(f"{CHILD_KINDS},pods"), "all that it made to go")
