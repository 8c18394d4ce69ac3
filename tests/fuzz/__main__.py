"""Runs one Python target under atheris: `python -m tests.fuzz TARGET BUILD CORPUS [FLAG...]`.

The folder BUILD has the extensions, built with sanitizers. Given a file in place of CORPUS, it
repeats that one input. `make fuzz` sets all this up.
"""

import gc
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import atheris


def _load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def main(name, build, corpus, *flags):
    _load("replaymesh.model._store", Path(build, "_store.so"))
    _load("replaymesh.transport._sockets", Path(build, "_sockets.so"))
    samples = importlib.import_module("tests.fuzz.samples")
    target = importlib.import_module(f"tests.fuzz.{name}_target")
    if not Path(corpus).is_file():
        Path(corpus).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target.seeds()):
            Path(corpus, f"seed-{number}").write_bytes(seed)
    # atheris's import hook would miss an editable install.
    for found in gc.get_objects():
        if type(found) is types.FunctionType and "/replaymesh" in found.__code__.co_filename:
            atheris.instrument_func(found)
    atheris.Setup([sys.argv[0], corpus, *flags], target.check)
    with samples.remembering_configs():
        atheris.Fuzz()


main(*sys.argv[1:])
