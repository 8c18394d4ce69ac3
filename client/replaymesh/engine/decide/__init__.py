"""The rules of a shard. Each function reads the state, and yields the entries that should follow.

A function that never changes anything is a plain one, and returns its answer at once.
"""
