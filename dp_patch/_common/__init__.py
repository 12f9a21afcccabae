"""What every layer uses: the options in force, warnings, the lock, the log, and the walks through nested values."""
