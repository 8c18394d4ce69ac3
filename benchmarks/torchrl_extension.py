"""TorchRL's C++ extension, which its prioritized samplers need, built for the installed PyTorch.

The one in its wheel loads only beside the PyTorch that it was built with. Running this module
compiles the wheel's sources, and leaves the installation as it is.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

NAME = "torchrl._torchrl"
LIBRARY = Path(__file__).resolve().parent.parent / "build" / "torchrl" / "_torchrl.so"


def build() -> None:
    package = importlib.util.find_spec("torchrl")
    assert package and package.origin, "TorchRL is not installed"
    sources, root = Path(package.origin).parent / "csrc", Path(torch.__file__).parent
    includes = [root / "include", root / "include/torch/csrc/api/include"]
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    command = [os.environ.get("CXX", "c++"), "-O3", "-std=c++20", "-shared", "-fPIC", "-w"]
    command += [f"-I{path}" for path in (*includes, sysconfig.get_path("include"))]
    command += [*map(str, sorted(sources.glob("*.cpp"))), f"-L{root / 'lib'}"]
    command += ["-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python", "-o", str(LIBRARY)]
    subprocess.run(command, check=True)


def load() -> None:
    """Call before anything imports TorchRL."""
    if "torchrl" in sys.modules:
        raise RuntimeError("TorchRL has already looked for its extension")
    spec = importlib.util.spec_from_file_location(NAME, LIBRARY)
    assert spec and spec.loader
    sys.modules[NAME] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[NAME])


if __name__ == "__main__":
    build()
