"""The rules for a module's attributes, and how the replicas' values are merged."""
