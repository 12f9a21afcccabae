"""A tiny Llama learns to count with the Hugging Face ``Trainer``: on one GPU, and on two under dp_patch."""

import tempfile

import torch
import transformers
from hardware import two_devices

import dp_patch

BATCH = 8


def counting(rows: int) -> list[dict[str, torch.Tensor]]:
    """Runs of numbers. Prompts of different lengths give the devices different numbers of labels."""
    positions = torch.arange(6)
    texts = [(start + positions) % 12 for start in range(rows)]
    return [
        {"input_ids": text, "labels": text.masked_fill(positions < row % 5, -100)} for row, text in enumerate(texts)
    ]


def train(gpus: int) -> list[float]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=12, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH // gpus,
            gradient_accumulation_steps=2,
            learning_rate=0.03,
            num_train_epochs=2,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        arguments._n_gpu = gpus  # only for this comparison: the Trainer takes every GPU that it sees
        trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, train_dataset=counting(33))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> tuple[list[float], list[float]]:
    with two_devices():
        one = train(gpus=1)
        with dp_patch.enabled(shares="even"):
            patched = train(gpus=2)
    print("step   loss on one GPU   with dp_patch")
    for step, (expected, got) in enumerate(zip(one, patched, strict=True), start=1):
        print(f"{step:4}   {expected:15.5f}   {got:13.5f}")
    return one, patched


if __name__ == "__main__":
    main()
