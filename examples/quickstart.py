"""Four ways in which DataParallel loses state: on one device, under stock DataParallel, and under dp_patch."""

import functools
import warnings
from collections.abc import Callable

import torch
from hardware import two_devices
from torch import Tensor, nn

import dp_patch

Wrap = Callable[[nn.Module], nn.Module]


def batch() -> Tensor:
    return torch.randn(10, 4).cuda()


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, noise: Tensor, turn: str) -> Tensor:
        if turn == "generator":
            self.fake = self.generator(noise)
        return self.critic(self.fake)


def stored_batch(wrap: Wrap) -> dict[str, str]:
    """1. A tensor stored in one step is used in the next"""
    gan, noise = Gan().cuda(), batch()
    model = wrap(gan)
    model(noise, turn="generator")
    return {
        "critic's score of self.fake": attempt(lambda: f"{model(noise, turn='critic').mean().item():.4f}"),
        "gan.fake.shape": attempt(lambda: str(tuple(gan.fake.shape))),
    }


class Cached(nn.Module):
    def __init__(self, on_build: Callable[[], None]) -> None:
        super().__init__()
        self.table: Tensor | None = None
        self.calls, self.on_build = 0, on_build

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        if self.table is None:
            self.table = torch.arange(4.0, device=x.device)
            self.on_build()
        return x + self.table


def lazy_attribute(wrap: Wrap) -> dict[str, str]:
    """2. A lazy attribute and a counter, after five batches"""
    builds = []
    net = Cached(lambda: builds.append(torch.cuda.current_device()))
    model = wrap(net)
    for _ in range(5):
        model(batch())
    return {"builds of self.table per device": f"{len(builds) / len(set(builds)):.0f}", "self.calls": str(net.calls)}


class Inspects(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x.new_tensor([[hasattr(self.weight, "ptype"), len(list(self.parameters()))]])


def parameter_flag(wrap: Wrap) -> dict[str, str]:
    """3. Parameters, as the forward sees them"""
    net = Inspects(4, 4).cuda()
    net.weight.ptype = True
    flagged, count = wrap(net)(batch()).amin(0).tolist()
    return {"self.weight.ptype is there": str(bool(flagged)), "number of self.parameters()": f"{count:.0f}"}


class Observed(nn.Linear):
    def __init__(self) -> None:
        super().__init__(4, 1)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        self.scale = 0.5 * self.scale + 0.5 * self.weight.detach().abs().max()
        return super().forward(x) / self.scale


def assigned_buffer(wrap: Wrap) -> dict[str, str]:
    """4. A buffer that the forward assigns"""
    net = Observed().cuda()
    critic = wrap(net)
    (critic(batch()) - critic(batch())).mean().backward()
    return {"self.scale": f"{net.scale.item():.4f}", "gradient of D(real) - D(fake)": f"{net.weight.grad.norm():.4f}"}


def attempt(read: Callable[[], str]) -> str:
    try:
        return read()
    except AttributeError as error:
        return type(error).__name__


def main() -> None:
    warnings.filterwarnings("ignore", ".*differ from stock")  # which the table shows
    with two_devices() as devices:
        parallel = functools.partial(nn.DataParallel, device_ids=devices)
        columns = {
            "one device": (lambda module: module, dp_patch.disabled()),
            "stock": (parallel, dp_patch.disabled()),
            "dp_patch": (parallel, dp_patch.enabled(shares="even")),
        }
        print(" " * 36 + "".join(f"{name:>16}" for name in columns))
        for case in (stored_batch, lazy_attribute, parameter_flag, assigned_buffer):
            results = []
            for wrap, scope in columns.values():
                torch.manual_seed(0)
                with scope:
                    results.append(case(wrap))
            print(case.__doc__)
            for label in results[0]:
                print(f"   {label:33}" + "".join(f"{result[label]:>16}" for result in results))


if __name__ == "__main__":
    main()
