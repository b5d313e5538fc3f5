"""Seeing and steering a run through its store alone."""
