"""Runs one Python target under atheris: `python -m tests.fuzz TARGET EXTENSION CORPUS [FLAG...]`.

EXTENSION is a build of the store with sanitizers. Given a file in place of CORPUS, it repeats that
one input. `make fuzz` sets all this up.
"""

import functools
import gc
import importlib
import importlib.util
import sys
import types
from pathlib import Path

import atheris


def _remember_parsed_configs():
    """Most inputs leave these texts alone, and checking them again would take most of the time."""
    from replaymesh.model.config import BufferConfig
    from replaymesh.model.schema import Schema

    for kind in (BufferConfig, Schema):
        kind.from_json = staticmethod(functools.lru_cache(64)(kind.from_json))
    # By identity, as a config has dicts and so no hash. The config is kept, and with it its id.
    to_json, texts = BufferConfig.to_json, {}

    def remembered_json(config):
        if len(texts) > 64:
            texts.clear()
        if id(config) not in texts:
            texts[id(config)] = (config, to_json(config))
        return texts[id(config)][1]

    BufferConfig.to_json = remembered_json


def main(name, extension, corpus, *flags):
    spec = importlib.util.spec_from_file_location("replaymesh.model._store", extension)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    target = importlib.import_module(f"tests.fuzz.{name}_target")
    if not Path(corpus).is_file():
        Path(corpus).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target.seeds()):
            Path(corpus, f"seed-{number}").write_bytes(seed)
    # atheris's import hook would miss an editable install.
    for found in gc.get_objects():
        if type(found) is types.FunctionType and "/replaymesh" in found.__code__.co_filename:
            atheris.instrument_func(found)
    _remember_parsed_configs()
    atheris.Setup([sys.argv[0], corpus, *flags], target.check)
    atheris.Fuzz()


main(*sys.argv[1:])
