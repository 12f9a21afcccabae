"""From the source to the replicas: ``send`` decides what each gets, and ``distribute`` makes the copies."""
