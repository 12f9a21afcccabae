"""The Hugging Face ``Trainer``."""
