"""Private. How messages travel: over ZeroMQ, or by a function call within one process."""
