"""Runs one role of the GRPO example, and records in a folder what the buffer gives it.

    python witness.py EXAMPLES FOLDER --role ...

The trainer dies once at each moment that the folder's `deaths.json` names, and no reward counts
until the folder has a file `calm`, so that every kill falls into the training.
"""

import json
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, sys.argv.pop(1))
import async_grpo as example

FOLDER = Path(sys.argv.pop(1))
LOG, _ = tempfile.mkstemp(".log", dir=FOLDER)
Buffer = example.rm.Buffer
claim, sample, delete, ack = Buffer.claim, Buffer.sample, Buffer.delete, Buffer.ack
save, evaluate = example.save, example.evaluate


def record(*event):
    os.write(LOG, pickle.dumps(event))


def saved_updates():
    path = FOLDER / "checkpoint"
    return pickle.loads(path.read_bytes())["updates"] if path.exists() else 0


def die_if_due(moment):
    plan, done = FOLDER / "deaths.json", FOLDER / moment
    due = json.loads(plan.read_text()).get(moment) if plan.exists() else None
    if due is not None and saved_updates() >= due and not done.exists():
        done.touch()
        os._exit(137)  # As abrupt as SIGKILL, which a container's first process cannot send itself.


def witnessed_claim(self, stage, *arguments, **named):
    work = claim(self, stage, *arguments, **named)
    record("claimed", work)
    return work


def witnessed_sample(self, *arguments, **named):
    batch = sample(self, *arguments, **named)
    record("sampled", time.monotonic(), saved_updates(), batch)
    return batch


def witnessed_delete(self, ids):
    record("filtering", ids)
    return delete(self, ids)


def mortal_ack(self, ids):
    die_if_due("before-ack")
    return ack(self, ids)


def mortal_save(*arguments):
    die_if_due("before-checkpoint")
    save(*arguments)


# `buffer.aio` is made at its first use, from these methods.
Buffer.claim, Buffer.sample = witnessed_claim, witnessed_sample
Buffer.delete, Buffer.ack = witnessed_delete, mortal_ack
example.save = mortal_save
example.evaluate = lambda *arguments: evaluate(*arguments) * (FOLDER / "calm").exists()
sys.exit(0 if example.main() else 1)
