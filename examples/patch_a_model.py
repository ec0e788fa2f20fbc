"""Record, tune, patch and run a pretrained model, on a machine with no NPU.

    python examples/patch_a_model.py [MODEL]

MODEL is the name or folder of a masked language model; the default downloads 270 MB. It needs `transformers`.
The patched model runs every linear layer's real kernel on the simulator: that checks the numbers, and is slow.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

import ascmm


def main(name: str, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForMaskedLM.from_pretrained(name).half().eval()
    tokens = tokenizer(f"The sun rises in the {tokenizer.mask_token}.", return_tensors="pt")
    masked = tokens.input_ids == tokenizer.mask_token_id

    with torch.inference_mode(), ascmm.record(folder / "shapes.csv"):
        before = model(**tokens).logits[masked]

    ascmm.tune(folder / "shapes.csv", folder / "tuned.db", backend="sim")
    table = ascmm.load(folder / "tuned.db")
    for winner in table.winners:
        print(f"{winner.problem}: {winner.latency_us:.1f} us (simulated) with {winner.config}")

    ascmm.patch(model, table)
    with torch.inference_mode():
        after = model(**tokens).logits[masked]

    stats = ascmm.stats()
    print(f"{stats.exact} calls ran a tuned kernel, and {sum(stats.fallbacks.values())} fell back to torch.")
    print(f"Torch says {tokenizer.decode(before.argmax())!r}, and ascmm {tokenizer.decode(after.argmax())!r}.")
    print(f"Logits reach {before.abs().max():.1f}, and differ by at most {(after - before).abs().max():.3f}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilbert-base-uncased", Path(scratch))
