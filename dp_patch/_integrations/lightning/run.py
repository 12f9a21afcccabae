"""What ``strategy="dp"`` does in Lightning 1.x and 2.x alike."""

from typing import Any

from torch import Tensor

import dp_patch
from dp_patch._common.arguments import Arguments
from dp_patch._common.placement import Placement
from dp_patch._wrapper import methods
from dp_patch._wrapper.no_sync import is_inside_no_sync
from dp_patch._wrapper.ways import Way

# Each step, with the precision plugin's context for it.
STEPS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


def has_several_gpus(strategy: Any) -> bool:
    return len(strategy.parallel_devices or ()) > 1 and strategy.root_device.type == "cuda"


def is_manual(strategy: Any, method: str) -> bool:
    return method == "training_step" and not strategy.lightning_module.automatic_optimization


def run_step(strategy: Any, method: str, arguments: Arguments, way: Way, **how: Any) -> Any:
    placement = Placement(tuple(strategy.parallel_devices), no_sync=is_inside_no_sync(strategy))
    with getattr(strategy.precision_plugin, STEPS[method])():
        return methods.run_step(strategy.lightning_module, arguments, placement, way, name=method, **how)


def with_mean_loss(output: Any) -> Any:
    """What a training step on replicas has returned, with the mean of the devices' losses."""
    loss = output.get("loss") if isinstance(output, dict) else output
    if not isinstance(loss, Tensor) or loss.ndim == 0:
        return output
    return {**output, "loss": loss.mean()} if isinstance(output, dict) else loss.mean()


def finish(strategy: Any) -> None:
    """After Lightning's own teardown, which has moved the module to the host."""
    if strategy.lightning_module is not None:
        dp_patch.release(strategy.lightning_module)
