"""What people do in a notebook, on a real IPython kernel."""

import ast
import contextlib
import os
import signal
import sys
import time

import psutil
import pytest
from jupyter_client.manager import KernelManager

from tests.cli.command import environment, eventually, free_ports

TOKEN = "open-sesame"
ADD_ONE = "buffer = server.connect()\nbuffer.add({'x': 1})\nbuffer.flush()"
IMPORTS = "import asyncio, os, time\nimport numpy as np\nimport replaymesh as rm"


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(transport="ipc", connection_file=str(folder / "kernel.json"))
        self.manager.kernel_spec.argv[0] = sys.executable
        variables = environment(IPYTHONDIR=str(folder), TMPDIR=str(folder))
        # With this variable ipykernel would not take over the descriptors of stdout and stderr.
        variables.pop("PYTEST_CURRENT_TEST", None)
        self.manager.start_kernel(cwd=str(folder), env=variables)
        self.client = self.manager.client()
        self.client.start_channels()
        self.begin()

    def begin(self):
        self.client.wait_for_ready(60)
        self.value(f"{IMPORTS}\nTOKEN = {TOKEN!r}")

    def run(self, code, interrupt_after=None):
        """All that the cell shows. It is interrupted that long after it first prints."""
        shown = {"result": None, "error": None, "stdout": "", "stderr": ""}

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                if interrupt_after is not None and not shown["stdout"]:
                    time.sleep(interrupt_after)
                    self.manager.interrupt_kernel()
                shown[content["name"]] += content["text"]
            elif kind == "execute_result":
                shown["result"] = content["data"]["text/plain"]
            elif kind == "error":
                shown["error"] = f"{content['ename']}: {content['evalue']}"

        self.client.execute_interactive(code, output_hook=note, stop_on_error=False, timeout=60)
        assert TOKEN not in str(shown)
        return shown

    def value(self, code):
        """Of a cell that shows no error and no warning."""
        shown = self.run(code)
        assert (shown["error"], shown["stderr"]) == (None, "")
        return shown["result"] and ast.literal_eval(shown["result"])

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel()


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with contextlib.closing(Notebook(tmp_path_factory.mktemp("kernel"))) as started:
        yield started


def have_ended(pids):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, pids))


@pytest.mark.parametrize("directory", [None, "again"])
def test_a_cell_that_serves_is_run_again(notebook, directory):
    (port,) = free_ports(1)
    call = f"rm.serve(rm.Table(capacity=9), port={port}, directory={directory!r}, token=TOKEN)"
    cell = f"server = {call}\n{ADD_ONE}\nserver"
    first = notebook.run(cell)
    assert (first["result"], first["stderr"]) == (f"Server(at 127.0.0.1:{port})", "")
    pids = notebook.value("server.pids")

    second = notebook.run(cell)
    assert "DataWarning: the server at" in second["stderr"] and "close() first" in second["stderr"]
    assert notebook.value("server.pids, len(buffer)") == (pids, 2)

    edited = cell.replace("capacity=9", "capacity=99")
    assert "this process started earlier: call its close() first" in notebook.run(edited)["error"]
    assert notebook.value("server.pids, len(buffer)") == (pids, 2)
    # A forked worker, as a DataLoader keeps them, has a copy of the listening socket.
    notebook.value(
        "import multiprocessing, warnings\n"
        "worker = multiprocessing.get_context('fork').Process(target=time.sleep, args=(60,))\n"
        "with warnings.catch_warnings(action='ignore'): worker.start()"
    )
    notebook.value("server.close()")
    assert notebook.run(edited)["error"] is None
    assert notebook.value("buffer.settings.capacity, len(buffer)") == (99, 3 if directory else 1)
    notebook.value("worker.kill(); buffer.close(); server.close()")


def test_an_interrupt_ends_the_call_and_nothing_else(notebook):
    pids = notebook.value(
        "server = rm.serve([rm.Table(capacity=10**7)], shards=2)\n"
        "buffer = server.connect()\nserver.pids"
    )
    waiting = notebook.run("print('now', flush=True)\nbuffer.sample(1, timeout=None)", 0.1)
    assert waiting["error"] == "KeyboardInterrupt: "

    notebook.value("count = 0")
    for _ in range(3):
        adding = notebook.run(
            "print('now', flush=True)\nwhile True:\n    buffer.add({'x': count})\n    count += 1",
            0.05,
        )
        assert (adding["error"], adding["stderr"]) == ("KeyboardInterrupt: ", "")
        # The interrupted call may have stored its step.
        assert notebook.value("len(buffer) - count") in (0, 1)
        notebook.value("count = len(buffer)")
    stored = "np.sort(np.concatenate([batch['x'] for batch in buffer.scan(10**5)]))"
    assert notebook.value(f"count > 0 and np.array_equal({stored}, np.arange(count))")
    assert notebook.value("server.pids") == pids
    notebook.value("buffer.close(); server.close()")


@pytest.mark.parametrize("is_served", [False, True], ids=["in-process", "served"])
def test_an_episode_goes_on_across_cells_without_a_warning(notebook, is_served):
    table = "rm.Table(capacity=9, item='episode')"
    served = f"(server := rm.serve({table}, token=TOKEN)).connect()"
    notebook.value(f"buffer = {served if is_served else f'rm.Buffer({table})'}")
    # Each cell runs in the kernel's event loop, and one that awaits runs as a task of its own.
    for number in range(6):
        awaiting = "await asyncio.sleep(0)\n" * (number % 3 > 0)
        notebook.value(f"{awaiting}buffer.add({{'x': {number}, 'terminated': {number == 5}}})")
    assert notebook.value("asyncio.get_running_loop().is_running()")
    assert notebook.value("[batch['x'].tolist() for batch in buffer.scan(1)]") == [list(range(6))]
    if is_served:
        shown = "server, buffer, buffer.writer(), buffer.stats(), vars(server), vars(buffer)"
        assert "Buffer(table 'replay', 127.0.0.1:" in notebook.run(shown)["result"]
        notebook.value("buffer.close(); server.close()")


def test_shards_end_with_the_kernel_and_the_next_one_has_their_items(tmp_path):
    cell = (
        f"server = rm.serve(rm.Table(capacity=9), port={free_ports(1)[0]}, directory='data')\n"
        f"{ADD_ONE}\nlen(buffer), server.pids"
    )
    with contextlib.closing(Notebook(tmp_path)) as notebook:
        size, pids = notebook.value(cell)
        notebook.manager.restart_kernel()
        notebook.begin()
        assert size == 1 and have_ended(pids)
        size, pids = notebook.value(cell)
        assert size == 2
        os.kill(notebook.value("os.getpid()"), signal.SIGKILL)
        eventually(lambda: have_ended(pids), 10)
