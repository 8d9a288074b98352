"""Trains a character n-gram model with Witten-Bell smoothing, and scores it on held-out text."""

import argparse
import json
import math
import sysconfig
from collections import Counter, defaultdict
from pathlib import Path

TEST_BYTES = 60_000

Model = dict[bytes, Counter[int]]


def read(files: list[Path], size: int) -> bytes:
    return b"".join(file.read_bytes() for file in files)[:size]


def train(text: bytes, order: int) -> Model:
    model: Model = defaultdict(Counter)
    for end, byte in enumerate(text):
        for length in range(min(order, end + 1)):
            model[text[end - length : end]][byte] += 1
    return dict(model)


def bits_per_byte(model: Model, text: bytes, order: int) -> float:
    totals = {context: seen.total() for context, seen in model.items()}
    bits = 0.0
    for end, byte in enumerate(text):
        chance = 1 / 256
        for length in range(min(order, end + 1)):
            context = text[end - length : end]
            if seen := model.get(context):
                chance = (seen[byte] + len(seen) * chance) / (totals[context] + len(seen))
        bits -= math.log2(chance)
    return bits / len(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--order", type=int, required=True)
    parser.add_argument("--train-kb", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    model = train(read(files[::2], args.train_kb * 1000), args.order)
    score = bits_per_byte(model, read(files[1::2], TEST_BYTES), args.order)
    print(f"{len(model):,} contexts, {score:.3f} bits a byte")
    args.out.write_text(json.dumps({"bits_per_byte": round(score, 4), "contexts": len(model)}))


if __name__ == "__main__":
    main()
