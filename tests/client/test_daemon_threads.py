"""A program may end while its daemon threads are inside the extension, without the GIL."""

import subprocess
import sys

PROGRAM = """
import threading
import numpy as np
import replaymesh as rm

def work(step, has_begun):
    buffer = rm.Buffer(capacity=8)
    while True:
        buffer.add(step)
        buffer.sample(2)
        has_begun.set()

large, to_convert = {"x": np.zeros(4 << 20, np.uint8)}, {"x": [[0.5] * 100] * 100}
for step in (large, large, large, to_convert):
    has_begun = threading.Event()
    threading.Thread(target=work, args=(step, has_begun), daemon=True).start()
    has_begun.wait()
"""


def test_a_program_ends_cleanly_while_daemon_threads_add_and_sample():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
