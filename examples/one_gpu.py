"""An image classifier for one GPU. It knows nothing of dp_patch or of DataParallel.

    python -m dp_patch --devices all --shares even --explain examples/one_gpu.py

Without two GPUs, add `--simulate 2`.
"""

import torch
from torch import nn

torch.manual_seed(0)
patterns = torch.randn(4, 1, 8, 8)


def batch(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(len(patterns), (size,))
    return (patterns[labels] + 2 * torch.randn(size, 1, 8, 8)).cuda(), labels.cuda()


model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4)).cuda()
criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for _ in range(20):
    images, labels = batch(32)
    optimizer.zero_grad()
    criterion(model(images), labels).backward()
    optimizer.step()

images, labels = batch(256)
with torch.no_grad():
    logits = model.eval()(images)
print(f"test loss {criterion(logits, labels):.4f}, accuracy {(logits.argmax(1) == labels).float().mean():.1%}")
