"""Updating weights by the whole batch's gradient, and all that is sharded."""
