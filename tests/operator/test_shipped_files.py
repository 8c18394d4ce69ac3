"""The chart, the example's manifests and the manual agree with the code."""

import re
import runpy
import tomllib
from pathlib import Path

import pytest
import yaml

from replaymesh._manifest import read_manifest
from replaymesh_operator import crd, names

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "replaymesh"


def test_the_crd_is_up_to_date():
    assert (CHART / "files" / "crd.yaml").read_text() == crd.as_yaml(), "run `make crd`"


def test_package_chart_and_image_have_one_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    for name in ("actors.yaml", "learner.yaml", "grpo/workers.yaml", "grpo/trainer.yaml"):
        assert f"image: replaymesh:{version}\n" in (ROOT / "examples/kubernetes" / name).read_text()


@pytest.mark.parametrize(("name", "folder"), [("apex_cartpole", "."), ("async_grpo", "grpo")])
def test_an_examples_manifest_has_the_examples_table(name, folder):
    table = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["TABLE"]
    manifest = read_manifest(ROOT / "examples/kubernetes" / folder / "buffer.yaml")
    assert manifest.spec.tables == (table,)


def test_the_manual_explains_every_reason_annotation_and_alert():
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    source = "".join(path.read_text() for path in (ROOT / "operator").rglob("*.py"))
    reasons = re.findall(r'Problem\(\s*"(\w+)"', source)
    assert reasons and not [
        word for word in (*reasons, *names.SWITCHES) if f"`{word}" not in manual
    ]
    alerts = re.findall(r"alert: (\w+)", (CHART / "files" / "alerts.yaml").read_text())
    monitoring = (ROOT / "docs" / "monitoring.md").read_text()
    assert alerts and not [alert for alert in alerts if f"`{alert}`" not in monitoring]
