"""Multi-GPU tests on a machine without GPUs."""

import torch as _torch  # noqa: F401  # first, so that hooks on its import do not find our modules half imported

from ._simulation import simulated_devices

__all__ = ["simulated_devices"]
