"""A quota, a LimitRange or Pod Security refuses the shards' pods."""

from tests.cluster.cluster import eventually


def policy(kind, **spec):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "policy"}, "spec": spec}


def set_quota(namespace, hard):
    namespace.apply(policy("ResourceQuota", hard=hard))
    # A quota refuses and counts nothing until its controller has filled in its status.
    eventually(lambda: namespace.get("resourcequota", "policy")["status"].get("used"), "the quota")


def test_pods_that_are_refused_start_once_the_cause_is_gone(namespace):
    set_quota(namespace, {"requests.storage": "1Mi"})
    namespace.apply(
        policy("LimitRange", limits=[{"type": "Container", "max": {"memory": "200Mi"}}])
    )
    buffer = namespace.buffer(storage={"size": "1Gi"})
    assert "exceeded quota: policy" in buffer.warned("Ready", "Rejected")
    namespace.kubectl("delete", "resourcequota", "policy")
    buffer.edit(tables=[{"capacity": 5}])
    assert "maximum memory usage per Container is 200Mi" in buffer.wait_for("Ready", "Rejected")
    namespace.kubectl("delete", "limitrange", "policy")
    buffer.settled()


def test_an_edit_that_cannot_run_takes_no_shard_down(namespace):
    set_quota(namespace, {"limits.memory": "900Mi"})
    buffer = namespace.buffer(shards=2, storage={"size": "1Gi"}).settled()
    processes = buffer.processes()

    def is_held_back(cause):
        assert cause in buffer.wait_for("Settled", "Rejected")
        assert (buffer.condition("Ready")["status"], buffer.processes()) == ("True", processes)

    # The first shard would still fit, and the second would not.
    buffer.edit(memory="460Mi")
    is_held_back("quota policy, which allows limits.memory=900Mi")
    buffer.edit(memory="256Mi", podTemplate={"spec": {"hostPID": True}})
    is_held_back('violates PodSecurity "restricted')

    # A third pod beside the two would not fit, but each takes the place of one.
    buffer.edit(memory="450Mi", podTemplate=None)
    assert buffer.restarted(processes).owned("pods")[0]["spec"]["containers"][0]["resources"][
        "limits"
    ] == {"memory": "450Mi"}
