"""The program of the operator's pods, which takes backups and restores them."""
