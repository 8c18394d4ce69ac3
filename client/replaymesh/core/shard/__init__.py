"""What a shard does with each message. An in-process buffer runs the very same engine."""
