"""What can be said of the package without building it. installs.py has the rest."""

import re
import subprocess
import sys
import tomllib

import yaml

import replaymesh as rm
from tests.docs.pages import PAGES, ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_no_source_folder_shadows_a_module():
    """With operator/__init__.py, Python could not even start pip from the repository's root."""
    assert (ROOT / "operator").is_dir() and not (ROOT / "operator" / "__init__.py").exists()


def test_package_chart_and_image_share_one_version():
    chart = yaml.safe_load((ROOT / "helm/replaymesh/Chart.yaml").read_text())
    assert PROJECT["version"] == chart["version"] == chart["appVersion"] == rm.__version__
    for path in [*PAGES.values(), *(ROOT / "examples").rglob("*.yaml")]:
        assert set(re.findall(r"replaymesh:(\d[\w.]*\d)", path.read_text())) <= {rm.__version__}, (
            path
        )


def test_importing_loads_nothing_optional_and_starts_no_thread():
    code = "import replaymesh, sys, threading; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    unneeded = {
        "asyncio",
        "greenlet",
        "kopf",
        "kubernetes",
        "torch",
        "gymnasium",
        "ml_dtypes",
        "obstore",
        "pyarrow",
        "simplejpeg",
        "yaml",
        "prometheus_client",
    }
    assert threads == "1" and "numpy" in modules and not unneeded & set(modules)
