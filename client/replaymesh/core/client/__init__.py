"""What actors and learners do with shards, over a Channel that is passed in."""
