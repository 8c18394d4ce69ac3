"""What all commands share."""

import subprocess
import sys

import replaymesh as rm
from tests.cli.command import output_of, refusal_of


def test_the_module_is_the_command():
    version = subprocess.check_output([sys.executable, "-m", "replaymesh", "--version"], text=True)
    assert version == f"replaymesh {rm.__version__}\n"


def test_with_no_arguments_it_lists_the_commands():
    listed = output_of().split()
    assert {"serve", "status", "save", "load", "check", "worker"} <= set(listed)


def test_an_unknown_command_is_refused():
    assert "invalid choice: 'start'" in refusal_of("start")


def test_worker_gets_its_own_arguments():
    assert "no_such_module" in refusal_of("worker", "no_such_module:make", "--queue", "jobs")
