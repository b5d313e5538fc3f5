"""All that the coordinator asks of Ray."""
