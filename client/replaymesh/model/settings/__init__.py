"""What users declare: `field`, `table` and `resource`, with the helpers in `declaration`."""
