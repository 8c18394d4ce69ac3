"""Tokens, encryption and the pods' privileges. Every test namespace enforces `restricted`."""

import json
import re
import subprocess

import pytest

from replaymesh.protocol.wire import token_digest
from tests.cluster.cluster import (
    CONTEXT,
    OPERATOR,
    ROOT,
    SYSTEM,
    Buffer,
    Refused,
    eventually,
    kubectl,
    operator_pods,
    run,
)

MARKER = "a recognisable observation"


@pytest.fixture(scope="module")
def buffers(module_namespace):
    """A buffer with encryption and one without, by whether they have it."""
    made = {
        encryption: module_namespace.buffer(name, encryption=encryption)
        for name, encryption in (("plain", False), ("encrypted", True))
    }
    return {encryption: buffer.settled() for encryption, buffer in made.items()}


def test_a_wrong_token_is_refused_and_a_clients_token_cannot_administer(buffers):
    buffer = buffers[False]
    config = buffer.namespace.get("configmap", "plain-config")["data"]["config.json"]
    printed = buffer.python(f"""
        import dataclasses, os
        from replaymesh.model.config import BufferConfig
        from replaymesh.transport.requests import ask_shards
        from replaymesh.transport.credentials import Credentials

        try:
            len(rm.connect(token="wrong"))
        except rm.Error as error:
            print(type(error).__name__)
        config = BufferConfig.from_json({config!r})
        newer = dataclasses.replace(config, epoch=config.epoch + 1)
        asking = ({{0: config.endpoints[0]}}, config.uid, Credentials.from_variables(os.environ))
        print(type(ask_shards(*asking, config=newer, timeout=10)[0]).__name__)
    """)
    assert printed.split() == ["Unauthorized", "Unauthorized"]


def test_unknown_keys_are_refused(buffers):
    printed = buffers[True].python("""
        import os, zmq
        from replaymesh.transport.requests import ask_shards
        from replaymesh.transport.credentials import Credentials

        print(len(rm.connect()) >= 0)
        public, secret = (key.decode() for key in zmq.curve_keypair())
        os.environ.update(REPLAYMESH_CLIENT_PUBLIC_KEY=public, REPLAYMESH_CLIENT_SECRET_KEY=secret)
        try:
            len(rm.connect(timeout=3))
        except rm.Error as error:
            print("refused:", error)
    """)
    assert printed.startswith("True\nrefused:") and "key" in printed


@pytest.mark.node
@pytest.mark.parametrize("encryption", [False, True])
def test_a_capture_shows_data_and_token_only_without_encryption(buffers, tmp_path, encryption):
    buffer, capture = buffers[encryption], tmp_path / "capture"
    host = buffer.owned("pods")[0]["status"]["podIP"]
    command = ["tcpdump", "-i", "cni0", "--immediate-mode", "-U", "-w", "-", f"host {host}"]
    with capture.open("wb") as file:
        tcpdump = subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True)
    try:
        assert "listening" in tcpdump.stderr.readline()
        buffer.python(f"""
            with rm.connect() as buffer:
                buffer.add({{"text": {MARKER!r} * 200}})
                assert {MARKER!r} in buffer.sample(1)["text"][0]
        """)
        eventually(lambda: capture.stat().st_size > 400 * len(MARKER), "both ways' packets")
    finally:
        tcpdump.terminate()
        tcpdump.communicate()
    token = buffer.namespace.secret(f"{buffer.name}-connection")["REPLAYMESH_TOKEN"]
    captured = capture.read_bytes()
    # What travels is a digest of the token, which would serve an eavesdropper just as well.
    assert (MARKER.encode() in captured, token_digest(token) in captured) == (not encryption,) * 2
    assert token.encode() not in captured


def test_secrets_stay_in_secrets(buffers, module_namespace):
    assert set(module_namespace.secret("plain-connection")) == {
        "REPLAYMESH_ADDRESS",
        "REPLAYMESH_TOKEN",
    }
    private = module_namespace.secret("encrypted-shards")
    for_shards_only = private.keys() - module_namespace.secret("encrypted-connection").keys()
    assert for_shards_only == {"REPLAYMESH_ADMIN_TOKEN", "REPLAYMESH_SERVER_SECRET_KEY"}
    public = [
        module_namespace.kubectl("get", "rb,events,statefulsets,pods,configmaps", "-oyaml"),
        module_namespace.kubectl("logs", "encrypted-0"),
        SYSTEM.kubectl("logs", f"deployment/{OPERATOR}"),
    ]
    assert not [name for name, value in private.items() if any(value in text for text in public)]
    for log in public[1:]:
        assert log and all("message" in json.loads(line) for line in log.splitlines())


def test_deleting_a_suspended_buffers_secret_replaces_its_credentials(module_namespace):
    module_namespace.buffer("rotated", suspend=True, storage={"size": "1Gi"}).settled()

    def token():
        return module_namespace.secret("rotated-connection")["REPLAYMESH_TOKEN"]

    old = token()
    module_namespace.kubectl("delete", "secret", "rotated-shards", "--wait=false")
    eventually(lambda: token() != old, "a new token", 15)
    assert module_namespace.secret("rotated-shards")["REPLAYMESH_TOKEN"] == token()


def test_the_manuals_copy_of_the_connection_secret_stays_and_works(buffers, namespace):
    manual = (ROOT / "docs" / "security.md").read_text()
    (script,) = re.findall(r"```sh\n(kubectl get secret pong-connection.*?)```", manual, re.DOTALL)
    script = script.replace("kubectl", f"kubectl --context {CONTEXT}").replace("pong", "encrypted")
    script = script.replace("team-a", namespace.name).replace(
        "-n rl", f"-n {buffers[True].namespace.name}"
    )
    run("bash", "-eo", "pipefail", "-c", script)
    assert Buffer(namespace, "encrypted").python("print(rm.connect().stats().shards)") == "1"
    assert (
        namespace.get("secret", "encrypted-connection")["metadata"]
        .keys()
        .isdisjoint({"ownerReferences", "labels"})
    )


def test_pods_cannot_write_their_root_and_shards_have_no_api_token(buffers, module_namespace):
    operator = operator_pods()[0]["metadata"]["name"]
    for namespace, pod in ((module_namespace, "plain-0"), (SYSTEM, operator)):
        with pytest.raises(Refused, match="Read-only file system"):
            namespace.kubectl("exec", pod, "--", "touch", "/tmp/file")
    with pytest.raises(Refused, match="No such file"):
        module_namespace.kubectl("exec", "plain-0", "--", "ls", "/var/run/secrets/kubernetes.io")


def test_the_network_policy_admits_only_clients_the_operator_and_scrapes(buffers):
    def named(name):
        return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}

    (policy,), (pod,) = buffers[False].owned("networkpolicies"), buffers[False].owned("pods")
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert policy["spec"]["policyTypes"] == ["Ingress"]
    assert [(rule["ports"], rule["from"]) for rule in policy["spec"]["ingress"]] == [
        ([{"port": 7450, "protocol": "TCP"}], [{"podSelector": {}}, named(SYSTEM.name)]),
        ([{"port": 9450, "protocol": "TCP"}], [named("monitoring")]),
    ]


def test_the_operator_may_do_no_more_than_it_needs():
    account = f"--as=system:serviceaccount:{SYSTEM.name}:{OPERATOR}"
    assert kubectl("auth", "can-i", "create", "statefulsets", account).strip() == "yes"
    for request in (
        "delete secrets",
        "delete statefulsets",
        "create pods --subresource=exec",
        "patch replaybuffers",
        "patch nodes",
        "delete persistentvolumes",
        "create jobs",
        "create rolebindings",
    ):
        with pytest.raises(Refused, match=r"(?m)^no$"):
            kubectl("auth", "can-i", *request.split(), account)
