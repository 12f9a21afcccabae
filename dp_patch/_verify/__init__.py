"""Comparing one call on all devices with the same call on one, on copies. ``check`` reads from top to bottom."""
