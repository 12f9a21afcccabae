"""Lightning 2.x has removed ``strategy="dp"``. This brings it back."""

import functools
import numbers
import pkgutil
import sys
from types import ModuleType
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection

import dp_patch
from dp_patch._common.arguments import Arguments
from dp_patch._integrations.lightning import run
from dp_patch._patching import Patches
from dp_patch._wrapper import ways
from dp_patch._wrapper.no_sync import no_sync


def apply(package: ModuleType, patches: Patches) -> None:
    registry, strategy = package.strategies.StrategyRegistry, _strategy_class(package.strategies)
    strategy()  # a version with other abstract methods fails here, and not in the user's Trainer
    registry.register("dp", strategy, description="DataParallel in one process, with dp_patch")
    patches.on_undo(functools.partial(registry.pop, "dp", None))


@functools.cache
def _strategy_class(strategies: Any) -> Any:
    class DataParallelStrategy(strategies.ParallelStrategy):  # type: ignore[misc]
        """One process, in which the steps are split across the devices. The module itself is never wrapped."""

        strategy_name = "dp"
        global_rank = local_rank = node_rank = 0
        world_size = 1

        @property
        def root_device(self) -> torch.device:
            return self.parallel_devices[0]  # type: ignore[no-any-return]

        def setup(self, trainer: Any) -> None:
            if sys.modules[strategies.__name__.rpartition(".")[0]].__version__.startswith(("2.0.", "2.1.")):
                self.model_to_device()  # later releases do that themselves
            super().setup(trainer)

        def model_to_device(self) -> None:
            self.model.to(self.root_device)

        def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return tensor

        all_gather = reduce

        def broadcast(self, obj: Any, src: int = 0) -> Any:
            return obj

        def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
            return decision

        def barrier(self, *args: Any, **kwargs: Any) -> None:
            pass

        def _step(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
            if not run.has_several_gpus(self):
                return getattr(super(), method)(*args, **kwargs)
            if not dp_patch.is_enabled():
                raise RuntimeError(
                    'strategy="dp" needs dp_patch, which has been disabled since this Trainer was made. '
                    "Call dp_patch.enable(), or make a Trainer with another strategy."
                )
            way = ways.of_step(is_manual=run.is_manual(self, method))
            output = run.run_step(self, method, Arguments(args, kwargs), way, before_gather=_with_vectors)
            return run.with_mean_loss(output) if way == "replicas" and method == "training_step" else output

        training_step = functools.partialmethod(_step, "training_step")
        validation_step = functools.partialmethod(_step, "validation_step")
        test_step = functools.partialmethod(_step, "test_step")
        predict_step = functools.partialmethod(_step, "predict_step")

        def block_backward_sync(self) -> Any:
            return no_sync(self)

        def __reduce__(self) -> tuple[Any, ...]:
            """It loads as the registry's "dp", and without dp_patch as one device, which gives the same results."""
            single = strategies.SingleDeviceStrategy((self.parallel_devices or ["cpu"])[0])
            lookup = _ByName(f"{strategies.__name__}:StrategyRegistry.get")
            return lookup, ("dp", single), vars(single) | self.__getstate__()

        def teardown(self) -> None:
            super().teardown()
            run.finish(self)

    return DataParallelStrategy


def _with_vectors(output: Any) -> Any:
    """As in Lightning 1.9: each number becomes a vector with an entry per device, and the loss is their mean."""
    return apply_to_collection(output, (numbers.Number, torch.Tensor), _as_vector)


def _as_vector(value: Any) -> Any:
    if isinstance(value, numbers.Number):
        return torch.tensor([value], device="cuda")
    return value[None] if value.ndim == 0 else value


class _ByName:
    """A function that is pickled as its name."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any) -> Any:
        return pkgutil.resolve_name(self._name)(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)
