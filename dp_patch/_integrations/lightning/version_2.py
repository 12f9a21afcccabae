"""Lightning 2.x has removed ``strategy="dp"``. This brings it back."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

import dp_patch
from dp_patch._integrations.common.shards import Arguments
from dp_patch._integrations.common.steps import delivering
from dp_patch._integrations.lightning import run
from dp_patch._patching import Patches


def apply(package: ModuleType, patches: Patches) -> None:
    registry, strategy = package.strategies.StrategyRegistry, _strategy_class(package.strategies.ParallelStrategy)
    strategy()  # a version with other abstract methods fails here, and not in the user's Trainer
    registry.register("dp", strategy, description="DataParallel in one process, with dp_patch")
    patches.on_undo(functools.partial(registry.pop, "dp", None))


@functools.cache
def _strategy_class(parallel_strategy: Any) -> Any:
    class DataParallelStrategy(parallel_strategy):  # type: ignore[misc]
        """One process, in which the steps are split across the devices. The module itself is never wrapped."""

        strategy_name = "dp"
        global_rank = local_rank = node_rank = 0
        world_size = 1

        @property
        def root_device(self) -> torch.device:
            return self.parallel_devices[0]  # type: ignore[no-any-return]

        def model_to_device(self) -> None:
            self.model.to(self.root_device)

        def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return tensor

        def all_gather(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            return tensor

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
            return run.run_step(self, method, Arguments(args, kwargs))

        training_step = functools.partialmethod(_step, "training_step")
        validation_step = functools.partialmethod(_step, "validation_step")
        test_step = functools.partialmethod(_step, "test_step")
        predict_step = functools.partialmethod(_step, "predict_step")

        @contextlib.contextmanager
        def block_backward_sync(self) -> Iterator[None]:
            with run.steps_of(self).no_sync():
                yield

        def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
            return super().optimizer_step(optimizer, delivering(closure, self.lightning_module), *args, **kwargs)

        def teardown(self) -> None:
            super().teardown()
            run.finish(self)

    return DataParallelStrategy
