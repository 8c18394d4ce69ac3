"""Runs a suite: starts its contenders, then lets them take turns, round after round."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.plan import OURS, WITH_TORCH, Probe, Setup
from benchmarks.timing import Reading

ROOT = Path(__file__).resolve().parent.parent
ANSWER_SECONDS = 300
STOP_SECONDS = 15


class Failed(Exception):
    """A contender crashed, hung or returned wrong data."""


def interpreter(setup: Setup) -> Path:
    if setup.release:
        return ROOT / f".venv-release-{setup.release}" / "bin" / "python"
    if setup.system in (*OURS, "pyzmq") and not setup.base:
        return Path(sys.executable)
    if setup.system in WITH_TORCH:
        return ROOT / ".venv-integrations" / "bin" / "python"
    return ROOT / f".venv-{'base' if setup.base else setup.system}" / "bin" / "python"


class Worker:
    """A process that runs worker.py. Its first answer is how to reach its table."""

    def __init__(self, setup: Setup, contact: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._failure = ""
        self._process = subprocess.Popen(
            [interpreter(setup), "-m", "benchmarks.worker"],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            start_new_session=True,  # So that it can be ended together with its servers.
        )
        self.ask(setup=dataclasses.asdict(setup), contact=contact)

    def ask(self, **request: object) -> None:
        assert self._process.stdin
        if not self._failure:
            with contextlib.suppress(BrokenPipeError):  # `answer` will say why.
                print(json.dumps(request), file=self._process.stdin, flush=True)

    def answer(self) -> Any:
        output = self._process.stdout
        assert output
        if not self._failure:
            ready, _, _ = select.select([output], [], [], ANSWER_SECONDS)
            if ready and (line := output.readline()):
                return json.loads(line)
            self._log.seek(0)
            cause = "ended" if ready else f"gave no answer in {ANSWER_SECONDS} s"
            self._failure = f"the contender {cause}:\n{''.join(self._log.readlines()[-15:])}"
            self.close()
        raise Failed(self._failure)

    def close(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._log.close()


class Suite(contextlib.ExitStack):
    """The processes that some probes need, and what has been measured with them."""

    def __init__(self, probes: Iterable[Probe]) -> None:
        super().__init__()
        self.readings: dict[Probe, list[Reading]] = {probe: [] for probe in probes}
        self.failures: dict[Probe, str] = {}
        self._holders: dict[Setup, Worker] = {}
        self._contacts: dict[Setup, dict[str, str]] = {}
        self._guests: dict[Probe, list[Worker]] = {}

    def _start(self, setup: Setup, contact: Mapping[str, str] | None = None) -> Worker:
        worker = Worker(setup, contact)
        self.callback(worker.close)
        return worker

    def prepare(self) -> None:
        # Peers fill slowly, so they do it while ours start one by one.
        setups = dict.fromkeys(probe.setup for probe in self.readings)
        self._holders = {s: self._start(s) for s in setups if s.system not in OURS}
        for probe in sorted(self.readings, key=lambda probe: probe.setup.system not in OURS):
            setup = probe.setup
            try:
                if setup not in self._holders:
                    self._holders[setup] = self._start(setup)
                if setup not in self._contacts:
                    self._contacts[setup] = self._holders[setup].answer()
                guests = [self._start(setup, self._contacts[setup]) for _ in probe.beside]
                self._guests[probe] = guests
                for guest in guests:
                    guest.answer()
            except Failed as failure:
                self.failures[probe] = str(failure)

    def run_round(self, number: int, seconds: float) -> None:
        """Every other round goes backwards, so that a drift in the machine favours nobody."""
        for probe in list(self.readings)[:: -1 if number % 2 else 1]:
            if probe not in self.failures and number < probe.most_rounds:
                try:
                    self.readings[probe].append(self._measure(probe, seconds * probe.stretch))
                except Failed as failure:
                    self.failures[probe] = str(failure)

    def _measure(self, probe: Probe, seconds: float) -> Reading:
        workers = [*self._guests[probe], self._holders[probe.setup]]
        for worker, task in zip(workers, [*probe.beside, probe.task], strict=True):
            worker.ask(task=dataclasses.asdict(task), seconds=seconds)
        holder = workers.pop()
        try:
            rates = [guest.answer()["rate"] for guest in workers]
        finally:
            # Even if a guest has failed, so that no answer is left over for the next probe.
            holder.ask()
            reading: Reading = holder.answer()
        return reading | {"beside_rate": sum(rates)} if rates else reading
