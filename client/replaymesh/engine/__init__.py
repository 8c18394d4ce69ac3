"""Private. A shard's state machine. An in-process buffer runs the same one."""
