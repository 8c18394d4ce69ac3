"""Private. What actors and learners do with shards: writing, sampling, topics and admin calls."""
