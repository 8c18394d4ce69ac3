"""A manifest with `expose`, away from a cluster."""

import re

import pytest

import replaymesh as rm
from replaymesh._manifest import read_manifest
from tests.cli.command import manifest, output_of, refusal_of, serving


def exposed(expose):
    return manifest(f"encryption: true\n  expose: {expose}")


def test_serve_stays_on_loopback_and_says_so(tmp_path):
    file = tmp_path / "pong.yaml"
    file.write_text(exposed("{sourceRanges: [192.0.2.0/24]}"))
    assert "pong is valid" in output_of("check", file)
    with serving(file) as process:
        assert process.address.startswith("127.0.0.1:")
        process.terminate()
        said = process.stderr.read()
    assert "--host stands for spec.expose" in said and "warning" not in said


def test_serve_warns_that_it_does_not_check_source_ranges(tmp_path):
    # The directory is refused after the warning, so nothing ever listens on that host.
    spec = {"encryption": True, "expose": {"sourceRanges": ["192.0.2.0/24"]}}
    with rm.serve({"name": "other", "capacity": 5}, directory=tmp_path):
        pass
    with (
        pytest.warns(rm.DataWarning, match="sourceRanges needs a load balancer"),
        pytest.raises(rm.InvalidInput, match="'other' exists"),
    ):
        rm.serve(spec | {"tables": [{"capacity": 5}]}, None, None, tmp_path, "t", host="0.0.0.0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (manifest("expose: {}"), "expose needs encryption: true"),
        (exposed("true"), "expose: expected a mapping"),
        (exposed("{type: nodePort}"), "type must be one of LoadBalancer, NodePort"),
        (exposed("{sourceRange: []}"), "did you mean 'sourceRanges'"),
        (exposed("{sourceRanges: 192.0.2.0/24}"), "sourceRanges must be a list"),
        (exposed("{sourceRanges: [192.0.2.7]}"), "192.0.2.7/32 for one address"),
        (exposed("{sourceRanges: [192.0.2.07/32]}"), "got '192.0.2.07/32'"),
        (exposed("{sourceRanges: [192.0.2.7/24]}"), "bits set beyond its prefix"),
        (exposed("{type: NodePort, sourceRanges: [0.0.0.0/0]}"), "needs type: LoadBalancer"),
        (exposed("{annotations: {internal: true}}"), 'write "true" in quotes'),
        (exposed("{annotations: [internal]}"), "annotations must be a mapping"),
        (exposed("{annotations: {a/b/c: x}}"), "a key of annotations must look like"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "pong.yaml").write_text(text)
    with pytest.raises(rm.InvalidInput, match=re.escape(message)):
        read_manifest(tmp_path / "pong.yaml")


def test_check_gives_the_refusal(tmp_path):
    (tmp_path / "pong.yaml").write_text(manifest("expose: {}"))
    assert "expose needs encryption: true" in refusal_of("check", tmp_path / "pong.yaml")
