"""The GRPO example, while each of its processes and shards is killed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import replaymesh as rm
from tests.pipelines.grpo.kills import AUDIT, WITNESS, kill_at_random, plan_deaths

EXAMPLES = Path(__file__).parents[2] / "examples"
ROLES = ("driver", "generator 0", "generator 1", "scorer", "trainer")


@pytest.mark.load
@pytest.mark.timeout(240)
def test_it_learns_through_kills_and_accounts_for_every_prompt(tmp_path):
    deaths = plan_deaths(tmp_path, ["before-checkpoint", "before-ack"])
    manifest = EXAMPLES / "kubernetes" / "grpo" / "buffer.yaml"
    with rm.serve(manifest, directory=tmp_path / "shards") as server:

        def start(program, *flags):
            command = [sys.executable, "-c", program, EXAMPLES, tmp_path, *flags]
            return subprocess.Popen(command, env=os.environ | server.environment)

        def start_role(name):
            flags = ["--checkpoint", tmp_path / "checkpoint"] if name == "trainer" else []
            return start(WITNESS, "--role", name.split()[0], *flags)

        def restart_the_killed():
            for name, process in processes.items():
                if process.poll() in (-signal.SIGKILL, 137):
                    processes[name] = start_role(name)
                else:
                    assert process.returncode is None, f"the {name} has ended by itself"

        def kill(victim):
            if victim in ROLES:
                processes[victim].kill()
                processes[victim].wait()
                restart_the_killed()
            else:
                os.kill(server.pids[victim], signal.SIGKILL)

        processes = {name: start_role(name) for name in ROLES}
        try:
            victims = [*ROLES[1:], "scorer", 0, 1]  # The numbers are shards.
            kill_at_random(tmp_path, victims, kill, deaths, restart_the_killed)
            assert processes["trainer"].wait() == 0
            processes["audit"] = start(AUDIT)
            assert processes["audit"].wait() == 0
        finally:
            for process in processes.values():
                process.kill()
                process.wait()
