"""Live traffic for a test to disturb: the near end of traffic_pod.py."""

import json
import subprocess
from pathlib import Path

from tests.cluster.cluster import eventually

SCRIPT = Path(__file__).with_name("traffic_pod.py").read_text()


class Traffic:
    def __init__(self, buffer, prefill, per_second=25, outside=None, series=None, waits=True):
        """It runs in a pod, unless `outside` is a machine to run it on.

        Several that share a table need a `series` each, from 0 to 15. An actor that `waits` stops
        while a shard owes it an answer; otherwise it goes on with the other shards.
        """
        self._waits = waits
        arguments = (
            "-c",
            SCRIPT,
            json.dumps([prefill, per_second, series, None if waits else 0.1]),
        )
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

    def _ask(self, line=""):
        print(line, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def numbers_used(self):
        """No number from this one on has left the actor. It may be in the midst of five."""
        return self._ask()["written"] + 5

    def census(self):
        """The set of numbers that each shard holds, by ordinal."""
        return {int(shard): set(numbers) for shard, numbers in self._ask("census").items()}

    def flows(self):
        """Assert that the actor and the learner both get on, and that nothing was evicted."""
        before = self._ask()
        # An actor that does not wait counts what it has queued, which no shard may have taken.
        rising = ("written", "sampled") if self._waits else ("written", "sampled", "size")

        def progress():
            now = self._ask()
            assert now["evicted"] == 0
            return all(now[count] > before[count] for count in rising)

        eventually(progress, "the actor and the learner to go on", 30)

    def _stop(self):
        self.flows()
        result = json.loads(self._process.communicate(timeout=60)[0])
        assert result["found"] + len(result["missing"]) == result["written"]
        return result

    def lost(self):
        """Stop, assert that no number is there twice, and return the set of those that are gone."""
        return set(self._stop()["missing"])

    def lost_nothing(self):
        """Stop, assert that every number is there exactly once, and return how many there are."""
        result = self._stop()
        assert not result["missing"]
        return result["found"]
