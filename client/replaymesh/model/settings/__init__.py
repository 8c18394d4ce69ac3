"""What users declare: `table` and `resource`, both written with the helpers in `declaration`."""
