"""Executing a ray.data.Dataset on worker 0, and handing the other workers their rows."""
