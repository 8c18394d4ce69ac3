"""Network namespaces as hosts, and functions that run on them.

The namespaces have no names, so the kernel removes each with its last process and descriptor. The
processes are killed with their parent. So nothing is left behind, however the parent ends.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import tempfile
import traceback
from pathlib import Path

#: Put before a command, so that it is killed with its parent even while it is frozen.
DIES_WITH_PARENT = ("setpriv", "--pdeathsig", "KILL")

_CLONE_NEWNET = 0x40000000
_PR_SET_PDEATHSIG = 1
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        number = ctypes.get_errno()
        raise OSError(number, f"{os.strerror(number)}: making network namespaces needs root")


@contextlib.contextmanager
def _coming_back():
    with open(_OWN_NAMESPACE) as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), _CLONE_NEWNET))


class Host:
    """A new network namespace, which has only loopback."""

    def __init__(self):
        with _coming_back():
            _check(_libc.unshare(_CLONE_NEWNET))
            self._descriptor = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        #: What `ip` takes after `netns`.
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.ip("link set lo up")

    def enter(self):
        """Move this thread here. Its later sockets, threads and processes are here too."""
        _check(_libc.setns(self._descriptor, _CLONE_NEWNET))

    @contextlib.contextmanager
    def entered(self):
        with _coming_back():
            self.enter()
            yield

    def ip(self, *commands):
        self._run_batch("ip", commands)

    def tc(self, *commands):
        self._run_batch("tc", commands)

    def _run_batch(self, program, commands):
        with self.entered():
            subprocess.run([program, "-batch", "-"], input="\n".join(commands).encode(), check=True)

    def sysctl(self, name, value):
        with self.entered():
            Path("/proc/sys", *name.split(".")).write_text(str(value))

    def bytes_sent(self, device):
        with self.entered():
            lines = Path("/proc/thread-self/net/dev").read_text().replace(":", " ").splitlines()
        return next(int(words[9]) for words in map(str.split, lines) if words[0] == device)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._descriptor)


@functools.cache
def own_host():
    """Move this process to a host of its own, for good: ZeroMQ's threads cannot move back."""
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    if any(name.startswith("ZMQ") for name in threads):
        raise RuntimeError("ZeroMQ would connect from the machine's own network: run these alone")
    host = Host()
    host.enter()
    return host


@contextlib.contextmanager
def scratch_folder():
    """Another process removes it once this one has ended, also if it was killed."""
    folder = tempfile.mkdtemp(prefix="replaymesh-rig-")
    command = ["sh", "-c", 'read -r _; rm -rf -- "$0"', folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as remover:
        try:
            yield Path(folder)
        finally:
            remover.communicate(b"\n")


class Job:
    """Calls a function in a forked process on a host. Leaving its `with` kills the process."""

    def __init__(self, host, function, *arguments):
        context = multiprocessing.get_context("fork")
        self._outcome, sender = context.Pipe(duplex=False)
        call = functools.partial(function, *arguments)
        self._process = context.Process(target=_work, args=(os.getpid(), host, call, sender))
        with sender:
            self._process.start()

    def done(self):
        return self._outcome.poll()

    def result(self, timeout=90):
        assert self._outcome.poll(timeout), f"the job has not ended after {timeout} s"
        value, error = self._outcome.recv()
        assert error is None, f"the job failed:\n{error}"
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._outcome.close()


def _work(parent, host, call, sender):
    _check(_libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL))
    if os.getppid() != parent:
        return
    host.enter()
    try:
        sender.send((call(), None))
    except BaseException:
        sender.send((None, traceback.format_exc()))
