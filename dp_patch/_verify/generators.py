"""Leaving the global random generators as they were."""

import random
import sys
from collections.abc import Sequence

import torch

from dp_patch import _torch


class Generators:
    """The states of torch's, Python's and NumPy's at one moment."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        generators = [torch.default_generator, *map(_torch.generator_of, devices)]
        self._torch = [(generator, generator.get_state()) for generator in generators]
        numpy = sys.modules.get("numpy.random")
        self._python, self._numpy = random.getstate(), numpy and numpy.get_state()

    def restore(self) -> None:
        for generator, state in self._torch:
            generator.set_state(state)
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy.random"].set_state(self._numpy)
