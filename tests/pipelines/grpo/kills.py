"""When the GRPO example's processes are killed, here or in pods."""

import json
import pickle
import random
import time
from pathlib import Path

WITNESS, AUDIT = (Path(__file__).with_name(name).read_text() for name in ("witness.py", "audit.py"))


def plan_deaths(folder, moments):
    """The trainer dies at each of these, after a random number of updates."""
    deaths = {moment: random.randint(2, 30) for moment in moments}
    (folder / "deaths.partial").write_text(json.dumps(deaths))
    (folder / "deaths.partial").replace(folder / "deaths.json")
    print("the trainer dies", deaths)
    return deaths


def kill_at_random(folder, victims, kill, deaths, tend=lambda: None):
    """Kill each victim, in a random order and a few updates apart. `tend` is called meanwhile."""

    def updates():
        path = folder / "checkpoint"
        return pickle.loads(path.read_bytes())["updates"] if path.exists() else 0

    def await_updates(count):
        deadline = time.monotonic() + 90
        while updates() < count:
            assert time.monotonic() < deadline, f"training has stopped at update {updates()}"
            tend()
            time.sleep(random.uniform(0, 0.05))

    for victim in random.sample(victims, len(victims)):
        await_updates(updates() + random.randint(2, 6))
        print("killing", victim, "at update", updates())
        kill(victim)
    await_updates(max(updates(), *deaths.values()) + 2)
    assert all((folder / moment).exists() for moment in deaths)
    (folder / "calm").touch()
