"""One call on replicas. ``call`` reads from top to bottom, and each of its verbs has a module or folder here."""
