"""Moving state between the source and its replicas, before and after they run."""
