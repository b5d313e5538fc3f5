"""Who writes and reads which bytes, and how stored objects match live ones. Pure functions."""
