"""Manifests as people type and save them: the clean file's result, or the key and the cure."""

import json

import pytest
import yaml

import replaymesh as rm
from replaymesh._manifest import Manifest, read_manifest
from replaymesh.model.settings.resource import BufferSpec, Storage, parse_bytes

CLEAN = """\
apiVersion: replaymesh.dev/v1alpha1
kind: ReplayBuffer
metadata: {name: pong}
spec:
  shards: 4
  memory: 4Gi
  storage: {size: 20Gi}
  tables:
    - name: replay
      capacity: 1000000
      epsilon: 0.000001
      nStep: 3
      fields:
        obs: {stack: 4}
"""
EXPECTED = Manifest(
    "pong",
    BufferSpec(
        shards=4,
        memory="4Gi",
        storage=Storage(size="20Gi"),
        tables=(rm.Table(capacity=10**6, epsilon=1e-6, n_step=3, fields={"obs": {"stack": 4}}),),
    ),
    has_shards=True,
)
JOB = "apiVersion: batch/v1\nkind: Job\nmetadata: {name: learner}\n"
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]\n" for i in range(1, 12)
)


def read(tmp_path, content):
    path = tmp_path / "pong.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_manifest(path)


SAME = {
    "clean": CLEAN,
    "exponents": CLEAN.replace("1000000", "1e6").replace("0.000001", "1e-6"),
    "exponents with a point": CLEAN.replace("1000000", "1.0E6").replace("0.000001", ".1e-5"),
    "underscores": CLEAN.replace("1000000", "1_000_000"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "several documents": f"---\n{JOB}---\n# nothing\n---\n{CLEAN}---\n",
    "joined files with BOMs": f"\ufeff{JOB}---\n\ufeff{CLEAN}",
    "nulls": CLEAN + "      minSize:\n  podTemplate: null\n",
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "kubectl get": yaml.dump({"kind": "List", "items": [{**yaml.safe_load(CLEAN), "status": {}}]}),
}


@pytest.mark.parametrize("variant", SAME)
def test_reads_like_the_clean_file(tmp_path, variant):
    assert read(tmp_path, SAME[variant]) == EXPECTED


REFUSED = [
    (CLEAN.replace("capacity", "capcity"), "'capcity': did you mean 'capacity'"),
    (CLEAN.replace("nStep", "n_step"), "'n_step': did you mean 'nStep'"),
    (CLEAN.replace("stack", "stak"), "field 'obs': unknown setting 'stak': did you mean 'stack'"),
    (CLEAN.replace("shards", "shard"), "'shard': did you mean 'shards'"),
    (CLEAN.replace("{size", "{sise"), "storage: unknown setting 'sise': did you mean 'size'"),
    (CLEAN.replace("spec:", "specs:"), "'specs': did you mean 'spec'"),
    (CLEAN + "suspend: true\n", "'suspend': indent it under spec"),
    (CLEAN + "      capacity: 5\n", "line 15: 'capacity' is given twice"),
    (CLEAN.replace("obs:", "y:"), 'write "y" in quotes'),
    (CLEAN.replace("obs:", "on:"), 'write "on" in quotes'),
    (CLEAN.replace("  shards", "\tshards"), "line 5 .* indent with spaces"),
    (CLEAN.replace("    - name", "      name"), "tables must be a list"),
    (CLEAN.replace("1000000", "1,000,000"), "capacity must be a whole number"),
    (CLEAN.replace("1000000", "3"), "capacity is below shards"),
    (CLEAN.replace("4Gi", "4GB"), "memory must be .* such as 512Mi"),
    (CLEAN.replace("4Gi", "191Mi"), "memory must be at least 192Mi"),
    (CLEAN.replace("20Gi", "20g"), "storage: size must be"),
    (CLEAN.replace("storage: {size: 20Gi}", "suspend: true"), "suspend needs storage"),
    (CLEAN.replace("v1alpha1", "v1"), "apiVersion must be replaymesh.dev/v1alpha1"),
    (CLEAN.replace("pong", "Pong"), "metadata.name must have"),
    (CLEAN.replace("pong", "p" * 53), "at most 52"),
    (CLEAN.replace("ReplayBuffer", "Replaybuffer"), "kinds found: 'Replaybuffer'"),
    (f"{CLEAN}---\n{CLEAN.replace('pong', 'ping')}", "'pong', 'ping'.* its own file"),
    ("", "no document has 'kind: ReplayBuffer'"),
    (("# café\n" + CLEAN).encode("cp1252"), "save the file as UTF-8"),
    ("a: !!python/name:os.getcwd", "not valid YAML"),
    ("a: 2024-13-45", "not valid YAML"),
    ("[" * 5000, "nested too deeply"),
    (ALIAS_BOMB, "aliases expanded"),
    ("#" * (8 * 2**20 + 1), "at most 8 MiB"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_refusal_names_the_file_the_key_and_the_cure(tmp_path, content, message):
    with pytest.raises(rm.InvalidInput, match=rf"pong\.yaml: .*{message}"):
        read(tmp_path, content)


def test_a_quoted_key_is_text(tmp_path):
    assert list(read(tmp_path, CLEAN.replace("obs:", '"y":')).spec.tables[0].fields) == ["y"]


def test_a_missing_file(tmp_path):
    with pytest.raises(rm.InvalidInput, match=r"absent\.yaml: cannot be read"):
        read_manifest(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("quantity", "count"),
    [("1Gi", 2**30), ("1.5Ki", 1536), ("500M", 5 * 10**8), ("7", 7), (7, 7), (1e9, 10**9)],
)
def test_quantities(quantity, count):
    assert parse_bytes(quantity) == count


@pytest.mark.parametrize(
    "quantity", ["512m", "1 Gi", "1Gi\n", "", "0", -1, 0.5, True, None, float("nan"), "9999Pi"]
)
def test_bad_quantities(quantity):
    with pytest.raises(rm.InvalidInput, match="memory must be"):
        parse_bytes(quantity)
