"""A GAN, written for one device, learns two peaks under DataParallel.

It stores its fake batch between the two optimizers' steps, and its spectral norm assigns a buffer.
Without `dp_patch.enable()` it stops at the first step: 'Gan' object has no attribute 'fake'.
"""

import torch
from hardware import two_devices
from torch import Tensor, nn
from torch.nn.functional import linear, normalize, softplus

import dp_patch

STEPS, BATCH, WIDTH = 120, 250, 32
LEARNING_RATES = {"generator": 0.1, "critic": 0.2}


class SpectralLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("u", normalize(torch.randn(outputs), dim=0))

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():  # one step of power iteration
            v = normalize(self.u @ self.weight, dim=0)
            self.u = normalize(self.weight @ v, dim=0)
        return linear(x, self.weight / (self.u @ self.weight @ v), self.bias)


class Gan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
        self.critic = nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), SpectralLinear(WIDTH, 1))

    def forward(self, x: Tensor, turn: str) -> Tensor:
        """The loss of each row. `x` is noise on the generator's turn, and real data on the critic's."""
        if turn == "generator":
            self.fake = self.generator(x)
            return softplus(-self.critic(self.fake))
        return softplus(-self.critic(x)) + softplus(self.critic(self.fake.detach()))


def real_data(rows: int) -> Tensor:
    return 3.0 * torch.randint(2, (rows, 1)) - 1.5 + 0.3 * torch.randn(rows, 1)


def histogram(values: Tensor) -> str:
    counts = torch.histc(values, bins=36, min=-3, max=3)
    return "".join(" .:-=+*#@"[level] for level in (8 * counts / counts.max()).round().int().tolist())


@torch.no_grad()
def show(step: int, gan: Gan, real: Tensor) -> None:
    fake = gan.generator(torch.randn_like(real).cuda()).cpu()
    distance = (fake.sort(0).values - real.sort(0).values).abs().mean()
    print(f"step {step:3}  |{histogram(fake)}|  earth mover's distance {distance:.3f}")


def main() -> None:
    dp_patch.enable(shares="even")  # so small a model would run on one GPU
    with two_devices() as devices:
        torch.manual_seed(0)
        gan = Gan().cuda()
        model = nn.DataParallel(gan, device_ids=devices)
        optimizers = {
            turn: torch.optim.Adam(getattr(gan, turn).parameters(), rate, betas=(0.5, 0.9))
            for turn, rate in LEARNING_RATES.items()
        }
        schedules = [torch.optim.lr_scheduler.LinearLR(each, 1.0, 0.0, STEPS) for each in optimizers.values()]
        target = real_data(2000)

        show(0, gan, target)
        for step in range(1, STEPS + 1):
            for turn, x in (("generator", torch.randn(BATCH, 1)), ("critic", real_data(BATCH))):
                optimizers[turn].zero_grad()
                model(x.cuda(), turn=turn).mean().backward()
                optimizers[turn].step()
            for schedule in schedules:
                schedule.step()
            if step % 20 == 0:
                show(step, gan, target)

        print(f"real data |{histogram(target)}|\n")
        print(dp_patch.explain(model))


if __name__ == "__main__":
    main()
