"""One call on replicas. ``call`` reads from top to bottom, and imports each of its verbs from here."""
