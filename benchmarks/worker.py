"""One contender's process. It reads a JSON request a line, and answers each with a JSON line.

The first request is the setup; the others are tasks, or empty to end a task that waits to be told.
Any error ends the process, with a traceback.
"""

from __future__ import annotations

import importlib
import json
import os
import sys

from benchmarks import rollouts
from benchmarks.plan import Setup, Task

CONTENDERS = {
    "replaymesh": ("ours", "Served"),
    "in-process": ("ours", "InProcess"),
    "reverb": ("reverb_peer", "Reverb"),
    "cpprb": ("cpprb_peer", "Cpprb"),
    "pyzmq": ("pyzmq_peer", "Pyzmq"),
    "torchrl": ("torchrl_pair", "TorchRL"),
    "ours for torchrl": ("torchrl_pair", "Ours"),
}
#: For the rollouts workloads.
QUEUES = {
    "replaymesh": ("queues.ours", "Ours"),
    "valkey": ("queues.valkey_peer", "Valkey"),
    "transferqueue": ("queues.transferqueue_peer", "TransferQueue"),
}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print goes to the log.
    opening = json.loads(sys.stdin.readline())
    setup = Setup(**opening["setup"])
    module, name = (QUEUES if setup.workload in rollouts.TOKENS else CONTENDERS)[setup.system]
    kind = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), name)
    contender = kind(setup, opening["contact"])
    with contender.cleanup:
        if opening["contact"] is None:
            contender.prepare()
        print(json.dumps(contender.contact), file=answers)
        for request in filter(None, map(json.loads, sys.stdin)):
            task = Task(**request["task"])
            reading = getattr(contender, task.action)(task, request["seconds"])
            print(json.dumps(reading), file=answers)
    os._exit(0)  # TensorFlow would wait at exit for the server that has just gone.


if __name__ == "__main__":
    main()
