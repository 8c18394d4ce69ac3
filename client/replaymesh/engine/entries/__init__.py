"""The kinds of change, by subject. `journal` gathers them under one name.

A new kind is one class, and below it the function that `apply` calls for it. A decision then yields
it. A `Durable` one needs a tag that no other has, or no shard with storage starts. Tags 4 and 9
belong to `log_format_1`.
"""
