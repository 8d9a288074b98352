"""Fine-tunes a language model on Python's standard library, and can go on from a checkpoint."""

import argparse
import json
import os
import sysconfig
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH, LENGTH = 4, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--save-every", type=int, default=250)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:30]
    tokens = AutoTokenizer.from_pretrained(args.model)("".join(file.read_text() for file in files), verbose=False)
    rows = torch.tensor(tokens["input_ids"]).unfold(0, LENGTH, LENGTH).to(device)
    held_out, train = rows[:BATCH], rows[BATCH:]

    checkpoint, first = Path(os.environ["FLEETD_CHECKPOINT"], "state.pt"), 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    for step in range(first + 1, args.steps + 1):
        # Seeded by the step, so that a resumed run sees the same batches.
        torch.manual_seed(args.seed * 10**6 + step)
        batch = train[torch.randint(len(train), (BATCH,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        Path(os.environ["FLEETD_PROGRESS"]).write_text(f"{step}/{args.steps}")
        if step % args.save_every == 0 and step < args.steps:
            # Renamed into place, so that the folder never holds half of one.
            draft = checkpoint.with_suffix(".tmp")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
            draft.replace(checkpoint)

    with torch.no_grad():
        loss = model.eval()(held_out, labels=held_out).loss.item()
    Path(os.environ["FLEETD_OUT"], "metrics.json").write_text(json.dumps({"loss": loss, "resumed_at": first}))


if __name__ == "__main__":
    main()
