"""The YAML file of a run: its keys, how it is read, and its secrets."""
