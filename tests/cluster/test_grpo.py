"""The GRPO example's manifests, while the containers of its workers and shards are killed."""

from pathlib import Path

import pytest
import yaml

from tests.cluster.cluster import IMAGE, ROOT, eventually, run
from tests.pipelines.grpo.kills import AUDIT, WITNESS, kill_at_random, plan_deaths

pytestmark = pytest.mark.node
FOLDERS = ("/opt/examples", "/state")


def witnessed_objects():
    """Each pod records on the trainer's volume, which pods on one node can share."""
    paths = sorted((ROOT / "examples" / "kubernetes" / "grpo").glob("*.yaml"))
    objects = [each for path in paths for each in yaml.safe_load_all(path.read_text())]
    pods = [each["spec"]["template"]["spec"] for each in objects if "template" in each["spec"]]
    (trainer,) = [pod for pod in pods if "volumes" in pod]
    for pod in pods:
        (container,) = pod["containers"]
        assert container["command"] == ["python", f"{FOLDERS[0]}/async_grpo.py"]
        container |= {"image": IMAGE, "command": ["python", "-c", WITNESS, *FOLDERS]}
        container["volumeMounts"] = trainer["containers"][0]["volumeMounts"]
        pod |= {key: trainer[key] for key in ("volumes", "securityContext")}
    return objects


def test_it_learns_through_kills_and_accounts_for_every_prompt(namespace):
    namespace.apply(*witnessed_objects())
    volume = eventually(
        lambda: namespace.get("pvc", "grpo-checkpoint")["spec"].get("volumeName"), "a volume"
    )
    folder = Path(namespace.get("pv", volume)["spec"]["local"]["path"])
    # Each container dies once, since Kubernetes waits 10 s before a second restart.
    deaths = plan_deaths(folder, ["before-ack"])

    def containers():
        return {
            pod["metadata"]["name"]: container
            for pod in namespace.find("pods")
            for container in pod["status"].get("containerStatuses", ())
        }

    def all_running():
        found = containers()
        return len(found) == 7 and all("running" in c["state"] for c in found.values()) and found

    def kill(pod):
        run("ctr", "task", "kill", "-s", "SIGKILL", first[pod]["containerID"].rpartition("/")[2])

    first = eventually(all_running, "the pods to run")
    victims = [pod for pod in first if not pod.startswith(("grpo-driver", "grpo-trainer"))]
    kill_at_random(folder, victims, kill, deaths)

    eventually(lambda: namespace.get("job", "grpo-trainer")["status"].get("succeeded"), "the goal")
    assert "Learnt:" in namespace.kubectl("logs", "job/grpo-trainer")
    print(namespace.kubectl("exec", "deploy/grpo-driver", "--", "python", "-c", AUDIT, *FOLDERS))

    def each_has_restarted_once():
        restarts = {pod: each["restartCount"] for pod, each in containers().items()}
        return restarts == {pod: int(not pod.startswith("grpo-driver")) for pod in first}

    eventually(each_has_restarted_once, "one restart for each kill, and no other", 20)
