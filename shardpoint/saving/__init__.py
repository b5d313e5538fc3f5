"""The sequence of a save, for a run and for Checkpointer alike."""
