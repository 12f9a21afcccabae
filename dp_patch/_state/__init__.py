"""What an attribute is worth across devices: rules, per-device values and their merge."""
