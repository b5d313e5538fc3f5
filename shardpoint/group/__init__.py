"""The workers as a group: their strategy, their ranks, and every collective."""
