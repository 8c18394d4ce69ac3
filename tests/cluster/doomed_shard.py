"""A buffer under traffic, with one shard on a node that is about to be lost."""

import re

from tests.cluster.cluster import eventually, run
from tests.cluster.nodes import placement

#: Prints why the shard at an address does not take a new client, or nothing if it does.
_CONNECT = """
import sys, replaymesh as rm
try:
    rm.connect(sys.argv[1], timeout=2).close()
except rm.Error as error:
    print(error)
"""


class DoomedShard:
    def __init__(self, buffer, client, traffic, worker):
        self.buffer, self._client, self.traffic = buffer, client, traffic
        self.ordinal = placement(buffer).index(worker.name)
        self.pod_name = f"{buffer.name}-{self.ordinal}"
        self.claim_name = f"data-{self.pod_name}"
        self.first_pod, self._first_claim = self.pod(), self._claim_uid()
        self._others = buffer.processes()
        del self._others[self.pod_name]
        self._census = traffic.census()
        self._used_at_census, self._used_at_cut = traffic.numbers_used(), None

    def pod(self):
        return self.buffer.namespace.get("pod", self.pod_name)

    def _claim_uid(self):
        claim = self.buffer.namespace.get("pvc", self.claim_name)
        return claim and not claim["metadata"].get("deletionTimestamp") and claim["metadata"]["uid"]

    def has_first_pod(self):
        pod = self.pod()
        return pod is not None and pod["metadata"]["uid"] == self.first_pod["metadata"]["uid"]

    def has_first_claim(self):
        return self._claim_uid() == self._first_claim

    def ask_first_pod(self):
        address = f"{self.first_pod['status']['podIP']}:7450"
        return run(*self._client.in_client_pod("python", "-c", _CONNECT, address))

    def wait_until_counted(self):
        """So that the operator's last count covers the census."""

        def counted():
            return self.buffer.status().get("items", 0) >= self._used_at_census

        eventually(counted, f"the operator to count {self.buffer.name}")

    def note_the_cut(self):
        self._used_at_cut = self.traffic.numbers_used()

    def reports(self, reason):
        """Wait until it is neither ready nor settled for this reason, and return the message."""

        def conditions():
            found = {each["type"]: each for each in self.buffer.status()["conditions"]}
            return found["Ready"]["reason"] == reason and (found["Ready"], found["Settled"])

        ready, settled = eventually(conditions, f"{self.buffer.name} to report {reason}", 120)
        assert (ready["status"], settled["status"], settled["reason"]) == ("False", "False", reason)
        return ready["message"]

    def heals(self):
        """Wait for a new pod to serve. The other shards must not have been restarted."""

        def is_replaced():
            pod = self.pod() or self.first_pod
            is_ready = any(each["ready"] for each in pod["status"].get("containerStatuses", ()))
            return is_ready and pod["metadata"]["uid"] != self.first_pod["metadata"]["uid"]

        eventually(is_replaced, f"a new pod {self.pod_name}", 180)
        self.buffer.wait_for("Ready", "Serving")
        assert self.buffer.settled().processes().items() >= self._others.items()
        self.traffic.flows()

    def lost_nothing(self):
        self.traffic.lost_nothing()
        assert self.has_first_claim() and self.buffer.condition("Degraded")["status"] == "False"
        assert not self.buffer.status().get("dataLoss")
        assert not {"DataLost", "VolumeLost"} & self.buffer.events().keys()

    def lost_only_its_items(self):
        """What it held is gone and was reported, and every other item is there once."""
        message = self.buffer.warned("Degraded", "DataLost")
        assert self.buffer.condition("Degraded")["status"] == "True"
        (loss,) = self.buffer.status()["dataLoss"]
        assert loss["shard"] == self.ordinal
        assert str(loss["items"]) in re.findall(r"\d+", message.replace(",", ""))

        lost, held = self.traffic.lost(), self._census[self.ordinal]
        assert lost & set().union(*self._census.values()) == held
        assert max(lost) < self._used_at_cut
        assert 0 < len(held) <= loss["items"] <= len(lost)
