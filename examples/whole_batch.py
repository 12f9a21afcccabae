"""Five models on one device, under stock DataParallel, and under dp_patch with no option, and the way that it picks."""

import functools
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from hardware import two_devices
from torch import Tensor, nn

import dp_patch

ROWS = 8
Wrap = Callable[[nn.Module], nn.Module]


def batch() -> Tensor:
    return torch.randn(ROWS, 4).cuda()


def batch_norm(wrap: Wrap) -> str:
    """batch norm: running variance"""
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=1.0)).cuda()
    wrap(net)(batch())
    return f"{net[1].running_var.mean():.4f}"


class Contrastive(nn.Linear):
    def forward(self, images: Tensor, texts: Tensor) -> Tensor:
        scores = super().forward(images) @ super().forward(texts).T
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def contrastive_loss(wrap: Wrap) -> str:
    """contrastive loss"""
    return f"{wrap(Contrastive(4, 4).cuda())(batch(), batch()).mean():.4f}"


class Captioned(nn.Linear):
    def forward(self, images: Tensor, captions: list[str]) -> Tensor:
        lengths = images.new_tensor([len(caption) for caption in captions])
        return super().forward(images)[:, 0] - lengths


def captions(wrap: Wrap) -> str:
    """list of captions: mean error"""
    errors = wrap(Captioned(4, 1).cuda())(batch(), ["a cat" + "!" * row for row in range(ROWS)])
    return f"{errors.mean():.4f}"


class Queued(nn.Linear):
    def __init__(self) -> None:
        super().__init__(4, 4)
        self.register_buffer("queue", torch.zeros(4 * ROWS, 4))

    def forward(self, x: Tensor) -> Tensor:
        keys = super().forward(x)
        self.queue = torch.cat([keys.detach(), self.queue[: -len(keys)]])
        return keys


def queue(wrap: Wrap) -> str:
    """queue: keys after two batches"""
    net = Queued().cuda()
    model = wrap(net)
    model(batch()), model(batch())
    return str(int(net.queue.any(1).sum()))


class Counting(nn.Linear):
    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return super().forward(x)


def counter(wrap: Wrap) -> str:
    """counter: calls after three"""
    net = Counting(4, 4).cuda()
    model = wrap(net)
    for _ in range(3):
        model(batch())
    return str(net.calls)


def attempt(case: Callable[[Wrap], str], wrap: Wrap) -> str:
    torch.manual_seed(0)
    try:
        return case(wrap)
    except RuntimeError as error:
        return type(error).__name__


def main() -> None:
    warnings.filterwarnings("ignore", "Was asked to gather")  # stock's, about the loss
    warnings.filterwarnings("ignore", ".*differ from stock")  # which the table shows
    with two_devices() as devices:
        wrappers: list[nn.Module] = []

        def parallel(module: nn.Module) -> nn.Module:
            wrappers.append(nn.DataParallel(module, devices))
            return wrappers[-1]

        print(" " * 36 + "".join(f"{name:>16}" for name in ("one device", "stock", "dp_patch", "way")))
        for case in (batch_norm, contrastive_loss, captions, queue, counter):
            run = functools.partial(attempt, case)
            with dp_patch.disabled():
                cells = [run(lambda module: module), run(parallel)]
            with dp_patch.enabled(shares="even"):
                cells.append(run(parallel))
                report = dp_patch.explain(wrappers[-1])
                shares = " ".join(f"{share:.0%}" for share in report.shares)
                cells.append("replicas" if report.cache_hits else f"exact {shares}")
            print(f"   {case.__doc__:33}" + "".join(f"{cell:>16}" for cell in cells))


if __name__ == "__main__":
    main()
