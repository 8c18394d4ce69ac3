"""Installs the working tree as users do, outside the checkout: `make test-install`."""

import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import replaymesh as rm
from tests.cli.command import environment, manifest

ROOT = Path(__file__).parents[2]
#: All that the base install brings, as it has since the first release.
BASE = {"replaymesh", "numpy", "pyzmq", "msgspec", "prometheus-client", "pyyaml", "xxhash"}
NEEDS_EXTRA = {
    "operator": "import runpy; runpy.run_module('replaymesh_operator', run_name='__main__')",
    "gymnasium": "import replaymesh.integrations.gymnasium",
    "torch": "import replaymesh.integrations.torch",
    "sb3": "import replaymesh.integrations.sb3",
    "torchrl": "import replaymesh.integrations.torchrl",
    "jax": "import replaymesh.integrations.jax",
    "bfloat16": "import replaymesh as rm;"
    " rm.Buffer(capacity=1, fields={'x': {'dtype': 'bfloat16'}}).add({'x': 1.0})",
    "aio": "import replaymesh as rm; rm.Buffer(capacity=1).aio",
    "jpeg": "import numpy, replaymesh as rm; frame = numpy.zeros((8, 8, 3), 'uint8');"
    " rm.Buffer(capacity=1, fields={'x': {'compress': 'jpeg'}}).add({'x': frame})",
    "urls": "import replaymesh as rm; rm.Buffer(capacity=1).save('s3://bucket/archive')",
    "parquet": "from replaymesh.cli import main; main(['export', '127.0.0.1:1', 'steps.parquet'])",
}
# Processor time, which other work on the machine does not add to.
TIME_IMPORT = (
    "from time import process_time as now; start = now(); import replaymesh; print(now() - start)"
)


class Installation:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)

    def run(self, program, *arguments):
        # Neither the development tools nor the checkout may help.
        variables = {k: v for k, v in environment().items() if k not in ("PYTHONPATH", "MAKEFLAGS")}
        paths = variables["PATH"].split(os.pathsep)
        variables["PATH"] = os.pathsep.join(p for p in paths if not p.startswith(str(ROOT)))
        command = [self.folder / "venv" / "bin" / program, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )

    def output(self, program, *arguments):
        result = self.run(program, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def check_that_it_works(self):
        imported = self.output("python", Path(__file__).with_name("two_shards.py"))
        assert imported.startswith(str(self.folder / "venv"))
        assert self.output("replaymesh", "--version") == f"replaymesh {rm.__version__}\n"
        (self.folder / "pong.yaml").write_text(manifest())
        assert "is valid" in self.output("replaymesh", "check", "pong.yaml")


def test_the_sdist_builds_a_wheel_that_works_with_no_extras(tmp_path):
    build = f"from scikit_build_core.build import build_sdist; build_sdist({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=ROOT, check=True)
    sdist = tmp_path / f"replaymesh-{rm.__version__}.tar.gz"
    with tarfile.open(sdist) as archive:
        paths = [Path(*Path(name).parts[1:]) for name in archive.getnames()]
    parts = {part for path in paths for part in path.parts}
    assert {"LICENSE", "CMakeLists.txt", "crd.yaml", "Dockerfile"} <= parts
    assert not parts & {"build", "dist", ".git", "__pycache__"}
    assert not [p for p in parts if p.startswith(".venv") or p.endswith(("_cache", ".so"))]
    assert sdist.stat().st_size < 2 << 20

    # What `pip install` does with an sdist, in two steps, so that the wheel can be looked at.
    installation = Installation(tmp_path)
    installation.output("pip", "wheel", "--no-deps", sdist)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    about = f"replaymesh-{rm.__version__}.dist-info"
    packages = {"replaymesh", "replaymesh_shard", "replaymesh_operator"}
    assert {name.split("/")[0] for name in names} == {about, *packages}
    wanted = {"replaymesh/py.typed", "replaymesh/model/_store.pyi", f"{about}/licenses/LICENSE"}
    wanted.add("replaymesh/transport/_sockets.pyi")
    assert wanted <= set(names)
    installation.output("pip", "install", wheel)
    installation.check_that_it_works()

    frozen = installation.output("pip", "list", "--format=freeze").lower().replace("_", "-")
    installed = {line.split("==")[0] for line in frozen.split()}
    assert installed - {"pip", "setuptools"} == BASE
    assert min(float(installation.output("python", "-c", TIME_IMPORT)) for _ in range(3)) < 0.5
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert NEEDS_EXTRA.keys() == extras["optional-dependencies"].keys()
    for extra, code in NEEDS_EXTRA.items():
        assert f"pip install 'replaymesh[{extra}]'" in installation.run("python", "-c", code).stderr


def test_a_git_url_installs(tmp_path):
    # A repository of its own, so that uncommitted work is tested too.
    repository = tmp_path / "replaymesh.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "add", "."], cwd=ROOT, check=True)
    commit = ["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message=The working tree"]
    subprocess.run([*git, *author, *commit], cwd=ROOT, check=True)

    installation = Installation(tmp_path)
    installation.output("pip", "install", f"git+{repository.as_uri()}")
    installation.check_that_it_works()
