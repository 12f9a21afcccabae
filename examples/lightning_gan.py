"""A Lightning GAN with ``strategy="dp"``, in Lightning 2.x or 1.9. It learns where a cloud of points lies."""

import logging

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from hardware import two_devices
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dp_patch

CENTRE = torch.tensor([2.0, -1.0])


class Gan(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 2), nn.Linear(2, 1)

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)

    def training_step(self, real: Tensor, batch_idx: int) -> None:
        for_generator, for_critic = self.optimizers()
        fake = self(torch.randn_like(real))
        self.descend(for_critic, (F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(real))).mean())
        self.descend(for_generator, F.softplus(-self.critic(fake)).mean())

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.SGD(self.generator.parameters(), lr=0.3),
            torch.optim.SGD(self.critic.parameters(), lr=0.5, weight_decay=0.5),
        ]

    def distance(self) -> float:
        """From the centre of the generated points to that of the real ones."""
        return (self(torch.zeros(2)) - CENTRE).norm().item()


def main() -> tuple[float, float, set[int]]:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    torch.manual_seed(0)
    gan = Gan()
    before = gan.distance()
    with two_devices(), dp_patch.enabled(shares="even"):
        trainer = pl.Trainer(
            accelerator="gpu",
            devices=2,
            strategy="dp",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(gan, DataLoader(CENTRE + 0.5 * torch.randn(40 * 64, 2), batch_size=64))
    after = gan.distance()
    used = {device for device, share in enumerate(dp_patch.explain(gan).shares) if share}
    print(f"Lightning {pl.__version__}: {trainer.global_step} optimizer steps for 40 batches on devices {sorted(used)}")
    print(f"Distance between the generated and the real centre: {before:.2f} before, {after:.2f} after")
    return before, after, used


if __name__ == "__main__":
    main()
