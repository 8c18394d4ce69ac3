"""Private. Messages, connections to shards, and exactly-once delivery, over a given Channel."""
