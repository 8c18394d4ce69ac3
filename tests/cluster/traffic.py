"""Live traffic for a test to disturb: the near end of traffic_pod.py."""

import json
import subprocess
from pathlib import Path

from tests.cluster.cluster import eventually

SCRIPT = Path(__file__).with_name("traffic_pod.py").read_text()


class Traffic:
    def __init__(self, buffer, prefill, per_second=25, outside=None):
        """It runs in a pod, unless `outside` is a machine to run it on."""
        arguments = ("-c", SCRIPT, prefill, per_second)
        command = (
            outside.python(*arguments) if outside else buffer.in_client_pod("python", *arguments)
        )
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=outside and outside.environment
        )

    def __enter__(self):
        self.flows()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def _counts(self):
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def flows(self):
        """Assert that the actor and the learner both get on, and that nothing was evicted."""
        before = self._counts()

        def progress():
            now = self._counts()
            assert now["evicted"] == 0
            return now["written"] > before["written"] and now["sampled"] > before["sampled"]

        eventually(progress, "the actor and the learner to go on", 30)

    def lost_nothing(self):
        """Stop, assert that every number is there exactly once, and return how many there are."""
        self.flows()
        result = json.loads(self._process.communicate(timeout=60)[0])
        assert (result["missing"], result["found"]) == (0, result["written"])
        return result["found"]
