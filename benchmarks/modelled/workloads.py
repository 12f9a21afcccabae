"""The models and batches whose steps are modelled. Their values mean nothing, since a dry trace computes none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

# Makes a batch of so many rows for a model, and gives the function that computes its loss.
Task = Callable[[nn.Module, int], Callable[[], Tensor]]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    task: Task
    rows: int  # on each device
    batches_per_step: int = 1
    trains: bool = True
    autocast: torch.dtype | None = torch.float16
    asks_no_sync: bool = True  # if not, only DDP's loop does


# Tasks


def texts(length: int, label_per_token: bool = False, masked: bool = True) -> Task:
    def task(model: nn.Module, rows: int) -> Callable[[], Tensor]:
        ids = torch.ones(rows, length, dtype=torch.long).cuda()
        inputs = {"input_ids": ids, "labels": ids if label_per_token else ids[:, 0]}
        if masked:  # the last token is padding
            inputs["attention_mask"] = (torch.arange(length) < length - 1).long().repeat(rows, 1).cuda()
        return lambda: model(**inputs).loss.mean()

    return task


def images(size: int, channels: int = 3) -> Task:
    def task(model: nn.Module, rows: int) -> Callable[[], Tensor]:
        pixels = torch.empty(rows, channels, size, size, device="cuda")
        labels = torch.zeros(rows, dtype=torch.long).cuda()

        def loss() -> Tensor:
            output = model(pixels)
            return nn.functional.cross_entropy(getattr(output, "logits", output), labels)

        return loss

    return task


def next_token(model: nn.Module, rows: int) -> Callable[[], Tensor]:
    ids = torch.ones(rows, 1, dtype=torch.long).cuda()
    return lambda: model(input_ids=ids).logits[0, 0, 0]


# Models


def bert() -> nn.Module:
    return transformers.BertForSequenceClassification(transformers.BertConfig())


def gpt2(**options: Any) -> nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **options))


def llama_with_frozen_body() -> nn.Module:
    """1.1 billion weights in 16 bits. Only the attention's value projections are trained, in 32."""
    config = transformers.LlamaConfig(
        use_cache=False,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
    )
    net: nn.Module = transformers.LlamaForCausalLM(config).half()
    for name, weight in net.named_parameters():
        weight.requires_grad_("v_proj" in name)
        if weight.requires_grad:
            weight.data = weight.data.float()
    return net


def resnet50() -> nn.Module:
    config = transformers.ResNetConfig()
    config.num_labels = 1000
    return transformers.ResNetForImageClassification(config)


def resnet18_for_small_images() -> nn.Module:
    config = transformers.ResNetConfig(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512])
    config.num_labels = 10
    net = transformers.ResNetForImageClassification(config)
    net.resnet.embedder.embedder.convolution = nn.Conv2d(3, 64, 3, padding=1)
    net.resnet.embedder.add_module("pooler", nn.Identity())
    return net


def digit_classifier() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 48, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(1200, 256),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(256, 10),
    )


def vit() -> nn.Module:
    # Its initialisation draws until the values lie in a range, which in a dry trace they may never do.
    transformers.ViTPreTrainedModel._init_weights = lambda *_: None  # type: ignore[method-assign]
    config = transformers.ViTConfig()
    config.num_labels = 1000
    return transformers.ViTForImageClassification(config)


# Batches that fill the devices.
LARGE = {
    "bert": Workload(bert, texts(128), rows=64),
    "bert_accumulating": Workload(bert, texts(128), rows=64, batches_per_step=4),
    "bert_evaluation": Workload(bert, texts(128), rows=128, trains=False),
    "gpt2": Workload(gpt2, texts(1024, label_per_token=True, masked=False), rows=4),
    "llama_mostly_frozen": Workload(llama_with_frozen_body, texts(512, label_per_token=True), rows=4),
    "resnet50": Workload(resnet50, images(224), rows=128),
    "vit": Workload(vit, images(224), rows=64),
}

# The sizes that scripts have when nobody has tuned them.
SMALL = {
    "bert_8_texts": Workload(bert, texts(128), rows=8),
    "bert_8_texts_in_32_bits": Workload(bert, texts(128), rows=8, autocast=None),
    "cifar": Workload(resnet18_for_small_images, images(32), rows=64, autocast=None),
    "digits": Workload(digit_classifier, images(28, channels=1), rows=32, autocast=None),
    "gpt2_decoding": Workload(gpt2, next_token, rows=2, trains=False),
    "gpt2_accumulating_by_hand": Workload(
        gpt2, texts(256, label_per_token=True, masked=False), rows=2, batches_per_step=8, asks_no_sync=False
    ),
    "resnet50_16_images": Workload(resnet50, images(224), rows=16, autocast=None),
}

WORKLOADS = LARGE | SMALL
