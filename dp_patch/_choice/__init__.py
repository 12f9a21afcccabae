"""What the default does with a plain wrapper's call. ``choose`` decides, and the other modules find out for it."""
