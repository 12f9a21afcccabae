"""Multi-GPU tests on a machine without GPUs."""

from ._simulation import simulated_devices

__all__ = ["simulated_devices"]
