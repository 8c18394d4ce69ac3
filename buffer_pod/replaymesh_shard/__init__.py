"""The shard process: sockets, the log, metrics and probes around the core engine."""
