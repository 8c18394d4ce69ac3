"""Prints the oldest versions that pyproject.toml admits, as constraints for pip."""

import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
        print(*(each.replace(">=", "==") for each in requirements), sep="\n")
