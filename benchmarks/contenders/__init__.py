"""One module for each system measured. Each is imported only in the venv that has that system."""
