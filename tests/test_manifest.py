"""Manifests as people type and save them: the clean file's result, or the key and the cure."""

import dataclasses
import json

import pytest
import yaml

import replaymesh as rm
from replaymesh._manifest import Manifest, read_manifest
from replaymesh.model.settings.resource import BufferSpec, Storage, parse_bytes

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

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
    "tabs that do not indent": f"---\t# a\n{CLEAN}".replace(": ", ":\t").replace("4\n", "4\t# b\n"),
    "other bases": CLEAN.replace("1000000", "0XF4240").replace("nStep: 3", "nStep: 0o3"),
    "y and n": CLEAN.replace("{stack: 4}", "{stack: 4, optional: n}") + "  suspend: N\n",
    "merges": CLEAN.replace("nStep: 3", "<<: [{nStep: 3}, {nStep: 4, gamma: 0}]\n      gamma: .99"),
    "odd keys elsewhere": f"{JOB}data: {{y: 1, on: 2024-13-45}}\n---\n{CLEAN}",
    "a typed List": json.dumps({"kind": "ReplayBufferList", "items": [yaml.safe_load(CLEAN)]}),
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
    ('a: "\\UFFFFFFFF"', "not valid YAML"),
    (CLEAN.replace("1000000", "1:30"), "capacity must be a whole number, got '1:30'"),
    (CLEAN.replace("1000000", "2024-13-45"), "capacity must be a whole number"),
    (CLEAN.replace("1000000", "0x" + "f" * 5000), "capacity must be a whole number"),
    (CLEAN.replace("1000000", "{{ .Values.n }}"), "line 10: .*template, render it"),
    (CLEAN.replace("nStep: ", "nStep:\xa0"), r"\\xa0' in line 12 with a space"),
    (f"```yaml\n{CLEAN}```\n", "line 1 .*Markdown fences"),
    (CLEAN.replace("nStep: 3", "nStep: *n"), "line 12 .*undefined alias"),
    (CLEAN.replace("nStep: 3", "roles: {next: *_next}"), "line 12 .*in quotes"),
    (CLEAN.replace("nStep: 3", "<<: 3"), "line 12: << takes a mapping"),
    (CLEAN + "        1: {}\n        '1': {}\n", "line 16: '1' is given twice"),
    (CLEAN.encode("utf-16-le"), "line 1 has the character .*save the file as UTF-8"),
    ("{}\n{}", "line 2 .*--- between two documents"),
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


def test_a_tab_in_quotes_stays(tmp_path):
    fields = read(tmp_path, CLEAN.replace("obs:", '"a\tb":\t')).spec.tables[0].fields
    assert list(fields) == ["a\tb"]


# What `kubectl label --local -o json` of release 1.34 prints for each.
WORDS = {
    **{"y": True, "N": False, "on": True, "OFF": False, "yEs": "yEs", "~": None, "nULL": "nULL"},
    **{"010": 8, "0o10": 8, "08": 8, "09.5": 9.5, "0X1f": 31, "-0b11": -3, "1__0": 10, "_1": "_1"},
    **{"1e3": 1000, "+.5e1": 5, "-.5": -0.5, "._5": "._5", "1.": 1, "1e": "1e", "1e400": "1e400"},
    **{word: word for word in ("1:30", "1:30.5", "2024-01-01", "2024-01-01T10:00:00Z", "=", "0x")},
    **{"!!str 1": "1", "!!int '3'": 3, "!!bool 'y'": True, "'y'": "y"},
}


def test_a_bare_word_means_what_it_means_to_kubectl(tmp_path):
    listed = "".join(f"      - {word}\n" for word in WORDS)
    found = read(tmp_path, f"{CLEAN}  podTemplate:\n    words:\n{listed}").spec.pod_template
    assert json.dumps(found["words"]) == json.dumps(list(WORDS.values()))


@pytest.mark.parametrize("key", ["1", "1.5", "true", "2024-01-01", "1:30"])
def test_a_key_that_kubectl_leaves_as_typed_is_text(tmp_path, key):
    assert list(read(tmp_path, CLEAN.replace("obs:", f"{key}:")).spec.tables[0].fields) == [key]


def test_an_octal_number_is_told_of(tmp_path):
    with pytest.warns(rm.DataWarning, match="line 10: 0100 is octal and means 64"):
        assert read(tmp_path, CLEAN.replace("1000000", "0100")).spec.tables[0].capacity == 64


#: Files that kubectl refuses or reads otherwise: the message, and the settings that they get here.
UNLIKE_KUBECTL = [
    (CLEAN.replace("name: replay", "name: y"), 'line 9: .*y as true.*write "y"', {"name": "y"}),
    (CLEAN + "      policyTopic: 1.10\n", 'as 1.1, .*write "1.10"', {"policy_topic": "1.10"}),
    (CLEAN + "      roles: {reward: y}\n", "reward must be text", {"roles": {"reward": "y"}}),
    (CLEAN.replace("obs:", "08:"), "the key 08 as 8", {"fields": {"08": {"stack": 4}}}),
    (CLEAN.replace("pong}", "pong, labels: {run: 7}}"), "run must be text", {}),
    (CLEAN + "      <<: {nStep: 5}\n", "line 15: .*replace the 'nStep' above it; put << first", {}),
    (CLEAN + "---\n    - name: more\n", "line 16: .*has no kind", {}),
    (CLEAN.replace("obs: {stack: 4}", "{obs:{stack: 4}}"), "line 14: .*a space after obs:", {}),
    (f"%YAML 1.1\n---\n{CLEAN}", "line 1: .*directive", {}),
    (f"--- !!map\n{CLEAN}", "line 1: .*only a comment after ---", {}),
    (f"{JOB}---\n{CLEAN}".replace("\n", "\r"), "line 4: .*lone CR", {}),
]


@pytest.mark.parametrize(
    ("content", "message", "settings"), UNLIKE_KUBECTL, ids=[m for _, m, _ in UNLIKE_KUBECTL]
)
def test_a_file_that_only_works_here_is_told_of(tmp_path, content, message, settings):
    with pytest.raises(rm.InvalidInput, match=message):
        read(tmp_path, content)
    with pytest.warns(rm.DataWarning, match=message):
        (table,) = read_manifest(tmp_path / "pong.yaml", for_cluster=False).spec.tables
    assert table == dataclasses.replace(EXPECTED.spec.tables[0], **settings)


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


def test_a_manifests_text_is_not_taken_for_its_path():
    with pytest.raises(rm.InvalidInput, match="manifest's text: save it in a file"):
        rm.serve(CLEAN)
