"""Manifests as people type them, and as OmegaConf holds them, served by real shards."""

import subprocess

import pytest
from omegaconf import OmegaConf

import replaymesh as rm
from replaymesh._declared import read_declared
from tests.cli.command import COMMAND, environment, manifest, output_of, refusal_of

pytestmark = pytest.mark.filterwarnings("error::replaymesh.DataWarning")

TYPED = """\
apiVersion: replaymesh.dev/v1alpha1
kind: ReplayBuffer
metadata: {name: pong}
spec:
  encryption: n\t# a tab before a comment
  tables:
    - name: 2024-01-01
      capacity: 1e3\t\t# and two
      policyTopic: 1:30
      fields:
        lives: {dtype: int32, optional: y}
"""


def settings_served(given):
    with rm.serve(given) as server, rm.connect(server.address) as buffer:
        return buffer.settings


def test_tabs_words_dates_and_times_mean_what_they_mean_to_kubectl(tmp_path):
    (tmp_path / "pong.yaml").write_text(TYPED)
    assert "Table 2024-01-01: 1,000 items" in output_of("check", tmp_path / "pong.yaml")
    lives = rm.Field(dtype="int32", optional=True)
    assert settings_served(tmp_path / "pong.yaml") == rm.Table(
        name="2024-01-01", capacity=1000, policy_topic="1:30", fields={"lives": lives}
    )


def test_what_only_works_here_fails_the_check_and_is_served_with_a_warning(tmp_path):
    (tmp_path / "pong.yaml").write_text(TYPED.replace("2024-01-01", "y"))
    told = 'line 7: Kubernetes reads y as true, and name must be text; write "y" in quotes'
    assert told in refusal_of("check", tmp_path / "pong.yaml")
    with pytest.warns(rm.DataWarning, match=told):
        assert settings_served(tmp_path / "pong.yaml").name == "y"


def test_a_manifest_may_come_through_a_pipe():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([COMMAND, "serve", "/dev/stdin"], env=environment(), **pipes) as process:
        try:
            process.stdin.write(manifest())
            process.stdin.close()
            with rm.connect(process.stdout.readline()) as buffer:
                assert buffer.settings.capacity == 1000
        finally:
            process.terminate()


TABLE = rm.Table(capacity=500, n_step=3, fields={"obs": rm.Field(shape=(2, 2))})
CONFIG = OmegaConf.create("""
size: 500
table: {capacity: "${size}", n_step: 3, fields: {obs: {shape: [2, 2]}}}
spec:
  shards: 2
  tables: [{capacity: "${size}", nStep: 3, fields: "${table.fields}"}]
manifest:
  apiVersion: replaymesh.dev/v1alpha1
  kind: ReplayBuffer
  metadata: {name: pong}
  spec: ${spec}
""")


def test_serve_takes_an_omegaconf_config():
    with rm.serve(CONFIG.manifest) as server, server.connect() as buffer:
        assert (buffer.settings, buffer.stats().shards) == (TABLE, 2)
    for given in (CONFIG.spec.tables, CONFIG.table, (CONFIG.table,), (TABLE,)):
        declared = read_declared(given)
        assert (declared.spec.tables, declared.has_shards) == ((TABLE,), False)
    assert read_declared(CONFIG.spec).spec == read_declared(CONFIG.manifest).spec


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("capacity: ???", "Missing mandatory value: capacity"),
        ("capacity: ${size}", "'size' not found"),
        ("{capacity: 9, n_step: 2, nStep: 3}", "n_step is given twice"),
        ("[{capacity: 9, n_stpe: 2}]", "did you mean 'n_step'"),
        ("[replay]", "serve takes a list of rm.Table"),
        ("{kind: Job, spec: {}}", "apiVersion must be"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_with_its_cause(text, cause):
    with pytest.raises(rm.InvalidInput, match=cause):
        rm.serve(OmegaConf.create(text))
