"""What ``DataParallel`` gains: a forward that picks devices and way, and the model's names, keys and programs."""
