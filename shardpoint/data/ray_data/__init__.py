"""The source for a ray.data.Dataset. What needs Ray itself is in the workers' package."""
