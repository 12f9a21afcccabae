"""Models with the layers of BERT, Llama and ResNet, at any width."""

import torch
from torch import Tensor, nn

VOCABULARY, MAX_TOKENS, CLASSES = 1000, 128, 10


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.dropout = nn.Dropout(0.1)
        self.heads = max(1, width // 64)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            part(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)
        )
        out: Tensor = self.dropout((q @ k.mT * q.size(3) ** -0.5).softmax(3)) @ v
        return out.transpose(1, 2).flatten(2)


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module, after: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut, self.after = branch, shortcut, after

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.after(self.branch(x) + (x if self.shortcut is None else self.shortcut(x)))
        return out


class Bert(nn.Module):
    """BERT-large has 24 layers of width 1024, and BERT-base 12 of 768."""

    def __init__(self, layers: int, width: int, words: int = VOCABULARY) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(MAX_TOKENS, width)
        self.register_buffer("position_ids", torch.arange(MAX_TOKENS))
        self.norm = nn.LayerNorm(width)
        self.layers = nn.Sequential(*(self._layer(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, CLASSES))

    @staticmethod
    def _layer(width: int) -> nn.Module:
        attention = nn.Sequential(_Attention(width), nn.Linear(width, width), nn.Dropout(0.1))
        mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))
        return nn.Sequential(*(_Residual(branch, nn.LayerNorm(width)) for branch in (attention, mlp)))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions(self.get_buffer("position_ids")[: tokens.size(1)])
        out: Tensor = self.head(self.layers(self.norm(x))[:, 0])
        return out


class _RootMeanSquare(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class _Decoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        self.before_attention, self.before_mlp = _RootMeanSquare(width), _RootMeanSquare(width)
        self.head_width = min(width, 64)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h, shape = self.before_attention(x), (*x.shape[:2], -1, self.head_width)
        q, k, v = (part(h).view(shape).transpose(1, 2) for part in (self.query, self.key, self.value))
        half = self.head_width // 2
        q, k = (own * cos + torch.cat([-own[..., half:], own[..., :half]], -1) * sin for own in (q, k))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        h = self.before_mlp(x)
        out: Tensor = x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))
        return out


class Llama(nn.Module):
    """A decoder with rotary positions, which classifies by its last token."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, CLASSES)
        self.layers = nn.ModuleList(_Decoder(width) for _ in range(layers))
        self.register_buffer("rates", torch.logspace(0, -4, min(width, 64) // 2).repeat(2))

    def forward(self, tokens: Tensor) -> Tensor:
        angles = torch.arange(tokens.size(1), device=tokens.device)[:, None] * self.get_buffer("rates")
        x, cos, sin = self.words(tokens), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        out: Tensor = self.head(x[:, -1])
        return out


def resnet(depths: tuple[int, ...], width: int) -> nn.Module:
    """ResNet-152 has depths (3, 8, 36, 3) and ResNet-50 (3, 4, 6, 3), both at width 64."""
    layers, channels = [*_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        inner = width * 2**stage
        for block in range(depth):
            stride = 2 if stage and not block else 1
            branch = nn.Sequential(
                *_convolution(channels, inner, 1),
                nn.ReLU(),
                *_convolution(inner, inner, 3, stride),
                nn.ReLU(),
                *_convolution(inner, 4 * inner, 1),
            )
            shortcut = None if block else nn.Sequential(*_convolution(channels, 4 * inner, 1, stride))
            layers.append(_Residual(branch, nn.ReLU(), shortcut))
            channels = 4 * inner
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]
