"""A worker's loop: what it tracks, how it resumes, and what happens between two steps."""
