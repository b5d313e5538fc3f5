"""Running a step that was traced for the whole batch on several replicas, each of which computes its own rows."""
