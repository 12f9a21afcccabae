"""Makes a model that works on one GPU work the same under ``torch.nn.DataParallel``."""

__version__ = "0.1.0"
