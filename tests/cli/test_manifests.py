"""`replaymesh check`, and manifests as people type them, for it and for `serve`."""

import re

import numpy as np
import pytest

import replaymesh as rm
from replaymesh.cli._check import estimate_item
from tests.cli.command import manifest, output_of, refusal_of, serving

CLEAN = manifest(tables="[{capacity: 1000000, epsilon: 0.000001, minSize: 1000}]")
EXPONENTS = manifest(tables="[{capacity: 1e6, epsilon: 1e-6, minSize: 1.0e3}]")
AMONG_OTHERS = f"---\nkind: ConfigMap\n---\n{EXPONENTS}---\n# nothing\n---\nkind: Job\n"
AS_TYPED = {
    "a BOM, CRLF, exponents and other documents": ("\ufeff" + AMONG_OTHERS)
    .replace("\n", "\r\n")
    .encode(),
    "UTF-16": CLEAN.encode("utf-16"),
}
VECTOR = {
    "obs": {"dtype": "float32", "shape": [17]},
    "next_obs": {},
    "action": {"dtype": "float32", "shape": [6]},
    "reward": {"dtype": "float32", "shape": []},
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "pong.yaml"


def test_a_file_as_typed_means_what_a_clean_one_does(file):
    file.write_text(CLEAN)
    expected = output_of("check", file)
    assert "pong is valid" in expected and "1,000,000 items" in expected
    for name, content in AS_TYPED.items():
        file.write_bytes(content)
        assert output_of("check", file) == expected, name
        with serving(file) as process, rm.connect(process.address) as buffer:
            assert buffer.settings == rm.Table(capacity=10**6, epsilon=1e-6, min_size=1000), name


@pytest.mark.parametrize("command", ["check", "serve"])
def test_a_misspelt_key_is_named_with_its_cure(file, command):
    file.write_text(manifest(tables="[{capacity: 10, min_size: 5}]"))
    assert "unknown setting 'min_size': did you mean 'minSize'?" in refusal_of(command, file)


def test_a_files_name_cannot_break_the_line_or_steer_the_terminal(tmp_path):
    line = refusal_of("check", tmp_path / "no\nsuch\x1b[2J.yaml")
    assert r"no\nsuch\x1b[2J.yaml: cannot be read" in line


def test_a_name_that_the_locale_lacks_is_escaped(file):
    file.write_bytes(manifest(tables="[{capacity: 10, fields: {\xe9: {}}}]").encode())
    assert r"not counting \xe9," in output_of("check", file, PYTHONIOENCODING="ascii")


def test_a_field_that_no_step_could_have_is_refused(file):
    fields = "{obs: {dtype: uint8, shape: [100000, 100000]}}"
    file.write_text(manifest(tables=f"[{{capacity: 10, fields: {fields}}}]"))
    assert re.search("table 'replay': field 'obs'.*512 MiB", refusal_of("check", file))


def test_it_warns_of_tables_that_cannot_fit_and_says_what_compression_must_do(file):
    def check(shape):
        fields = f"{{obs: {{dtype: uint8, shape: {shape}}}}}"
        file.write_text(manifest("shards: 2", f"[{{capacity: 1e6, fields: {fields}}}]"))
        return output_of("check", file)

    assert "Warning: the tables need at least 6.6 GiB" in check([7056])
    assert re.search(r"compression shrinks those fields [5-7]\.\d times", check([84, 84]))


@pytest.mark.parametrize(
    "settings", [{}, {"n_step": 3}, {"item": "sequence", "length": 20, "stride": 10}], ids=str
)
def test_the_estimate_is_near_what_a_full_table_takes(settings):
    buffer = rm.Buffer(capacity=20_000, fields=VECTOR, **settings)
    count = 20_001 * settings.get("stride", 1) + 20
    obs = np.random.default_rng(0).random((count + 1, 17), np.float32)
    steps = {"obs": obs[:-1], "next_obs": obs[1:], "action": obs[1:, :6], "reward": obs[1:, 0]}
    buffer.extend(steps)
    stats, estimate = buffer.stats(), estimate_item(buffer.settings)
    assert stats.size == 20_000 and not estimate.gaps
    assert stats.bytes / stats.size == pytest.approx(estimate.plain, rel=0.2)


def test_the_estimate_says_what_it_leaves_out():
    fields = {"tokens": {"dtype": "int32", "shape": [], "ragged": True}, "obs": {"stack": 4}}
    gaps = estimate_item(rm.Table(capacity=1, item="episode", fields=fields)).gaps
    assert "tokens, obs" in gaps[0] and "episode" in gaps[1]


def test_the_estimate_takes_settings_that_hold_only_beside_others():
    image = {"dtype": "uint8", "shape": [64, 64]}
    fields = {"goal": image | {"future": True}, "next_goal": {}, "done": image | {"mutable": True}}
    estimate = estimate_item(rm.Table(capacity=1, fields=fields, roles={"done": "over"}))
    assert (estimate.compressible, estimate.plain // 4096) == (4096, 1)
