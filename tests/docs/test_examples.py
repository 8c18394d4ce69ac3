"""The manual's code runs, and its manifests, commands and links are valid."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import yaml

import replaymesh as rm
from replaymesh._manifest import read_manifest
from replaymesh.cli._main import build_parser
from tests.cli.command import environment, serving
from tests.docs.pages import FENCE, PAGES, ROOT, blocks, pages_with, text_of

#: `make test-integrations` runs the programs of all but the first, with their libraries.
RUN_ELSEWHERE = ("README", "collector", "integrations", "jax", "torchrl")


@pytest.mark.parametrize("page", [p for p in pages_with("python") if p not in RUN_ELSEWHERE])
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    text, namespace = text_of(page), {"__name__": "__main__"}
    for block in FENCE.finditer(text):
        # `make test-integrations` runs the recipe for Minari, on a dataset that it makes.
        if block[1] == "python" and "import minari" not in block[2]:
            # Padded, so that a traceback has the page's line numbers.
            code = "\n" * text.count("\n", 0, block.start(2)) + block[2]
            exec(compile(code, str(PAGES[page]), "exec"), namespace)


def test_the_readmes_actor_and_learner_work_together(tmp_path):
    for code in blocks("README", "yaml") + blocks("README", "python"):
        (tmp_path / re.match(r"# (\w+\.\w+)\n", code)[1]).write_text(code)
    with serving(tmp_path / "buffer.yaml") as server, rm.connect(server.address) as buffer:
        variables = environment(REPLAYMESH_ADDRESS=server.address)
        programs = [tmp_path / "learner.py", tmp_path / "actor.py"]
        processes = [subprocess.Popen([sys.executable, path], env=variables) for path in programs]
        assert [process.wait() for process in processes] == [0, 0]
        assert (len(buffer), buffer.stats().sampled) == (5000, 500 * 256)
        weights = buffer.poll("weights").value
        assert np.isfinite(weights).all() and weights.any()


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_a_pages_manifests_are_valid(page, tmp_path):
    for code in blocks(page, "yaml"):
        assert list(yaml.safe_load_all(code))
        if re.search("ReplayBuffer|tables:", code):
            (tmp_path / "buffer.yaml").write_text(code)
            assert read_manifest(tmp_path / "buffer.yaml").spec.tables


def commands(program):
    """The arguments of each use of `program`, in any page's shell blocks."""
    lines = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
    uses = (re.search(rf"(?:^|-- |&& ){program} ([^#&|;]*)", line) for line in lines)
    return [shlex.split(use[1]) for use in uses if use]


def test_the_replaymesh_commands_parse():
    assert commands("replaymesh")
    for arguments in commands("replaymesh"):
        build_parser().parse_args(arguments)


def test_the_make_targets_exist():
    rules = subprocess.run(["make", "-qp", "Makefile"], cwd=ROOT, capture_output=True, text=True)
    known = set(re.findall(r"^([a-z][\w-]*):", rules.stdout, re.MULTILINE))
    uses = [use for page in PAGES for use in re.findall("`make ([^`]+)`", text_of(page))]
    words = [word for use in [*map(shlex.split, uses), *commands("make")] for word in use]
    # Variables and placeholders have capitals.
    assert {"demo", "test"} <= {word for word in words if word.islower()} <= known


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", text_of(page))):
        file, _, anchor = link.partition("#")
        target = PAGES[page].parent / file if file else PAGES[page]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+)\.md", text_of("README")))
    assert linked == PAGES.keys() - {"README"}
