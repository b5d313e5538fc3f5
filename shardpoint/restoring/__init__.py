"""The sequence of a restore, for a run and for Checkpointer alike."""
