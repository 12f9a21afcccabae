"""What ``DataParallel`` gains: a forward that picks the way, the model's attributes, and its checkpoints."""
