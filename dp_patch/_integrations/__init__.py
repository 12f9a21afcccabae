"""Adapters for frameworks, each applied once its framework has been imported."""


def activate() -> None:
    """Adapt the frameworks that are imported, now or later. Called on every ``enable()``."""


def deactivate() -> None:
    """Undo every adapter. Called on every ``disable()``."""
