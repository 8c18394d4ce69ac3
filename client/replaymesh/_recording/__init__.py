"""From what environments return to a table's steps: shared by the collector and the integrations.

Nothing here needs Gymnasium.
"""
