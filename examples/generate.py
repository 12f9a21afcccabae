"""``generate`` on a ``DataParallel`` gives one device's text and uses every device. It downloads distilgpt2."""

from typing import Any

import transformers
from hardware import two_devices
from torch import nn

import dp_patch

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The lighthouse keeper", "Once", "To bake good bread, you need", "My favourite number is"]


def compare(model: nn.Module, tokenizer: Any) -> tuple[list[str], list[str], tuple[float, ...]]:
    """The texts from one device, those from two, and each device's share of the work."""
    with two_devices() as device_ids:
        prompts = tokenizer(PROMPTS, return_tensors="pt", padding=True).to("cuda")

        def texts_from(model: Any) -> list[str]:
            tokens = model.generate(**prompts, max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.pad_token_id)
            return tokenizer.batch_decode(tokens, skip_special_tokens=True)

        one = texts_from(model.cuda())
        with dp_patch.enabled(shares="even"):
            return one, texts_from(nn.DataParallel(model, device_ids)), dp_patch.explain(model).shares


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    one, patched, shares = compare(transformers.AutoModelForCausalLM.from_pretrained(MODEL), tokenizer)
    for expected, got in zip(one, patched, strict=True):
        print(f"one device:  {expected!r}\ntwo devices: {got!r}\n")
    print("Share of the work:", ", ".join(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
