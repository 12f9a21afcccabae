"""Running one method of a module, such as ``training_step``, across devices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from dp_patch._integrations.common.collectors import Collectors
from dp_patch._integrations.common.outputs import Joiner
from dp_patch._integrations.common.shards import Arguments, count_rows, divide, run_shards, shard_sizes, warn_unsplit
from dp_patch._seams import deliver_gradients


class Steps:
    """What lasts from one step to the next. It holds no module and no tensor.

    Attributes:
        holding: the steps leave their gradients on their devices.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = devices
        self.holding = False
        self._per_sample: dict[str, bool] = {}
        self._collectors: set[str] = set()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        earlier, self.holding = self.holding, True
        try:
            yield
        finally:
            self.holding = earlier

    def run(self, module: nn.Module, method: str, arguments: Arguments, spread: bool = False) -> Any:
        """What ``method`` returns for the whole batch. For ``spread``, see :class:`Joiner`."""
        rows = count_rows(arguments)
        if rows is None:
            warn_unsplit(module, method)
            if not self.holding:
                deliver_gradients(module)
            return getattr(module, method)(*arguments.args, **arguments.kwargs)
        collectors = Collectors(module, self._collectors)

        def step(replica: nn.Module, shard: Arguments) -> Any:
            with collectors.lent_to(replica):
                return getattr(replica, method)(*shard.args, **shard.kwargs)

        sizes, home = shard_sizes(rows, len(self.devices)), self.devices[0]
        outputs = run_shards(module, step, divide(arguments, sizes, self.devices), self.devices, self.holding)
        collectors.collect(home)
        loss_at = ("", "['loss']") if method == "training_step" else ()
        return Joiner(type(module), method, home, sizes, sizes, self._per_sample, loss_at, spread).join(outputs)


def delivering(closure: Callable[[], Any], *modules: nn.Module) -> Callable[[], Any]:
    """An optimizer's closure that leaves no gradient held, even if it skips its backward."""

    def run() -> Any:
        loss = closure()
        for module in modules:
            deliver_gradients(module)
        return loss

    return run
