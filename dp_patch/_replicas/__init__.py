"""The replicas themselves: what they mirror, and how they are built and reused."""
