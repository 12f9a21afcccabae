"""Turning dp_patch on: the switch, the table of patches, start-up, the command line and the pytest plugin."""
