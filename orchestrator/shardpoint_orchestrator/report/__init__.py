"""What a run has recorded, as tables and as a page."""
