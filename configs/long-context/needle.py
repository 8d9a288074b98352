"""Hides a number in a text of about CONTEXT tokens, and asks the served model for it."""

import json
import os
import random
import sys
import urllib.request
from pathlib import Path

TRIALS = 20
FILLER = "The river runs past the old mill."
FILLER_TOKENS = 8


def complete(model: str, prompt: str) -> str:
    body = json.dumps({"model": model, "prompt": prompt, "max_tokens": 12, "temperature": 0}).encode()
    url = f"http://127.0.0.1:{os.environ['FLEETD_PORT']}/v1/completions"
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)["choices"][0]["text"]


def main(model: str, context: str, seed: str) -> None:
    draw, found = random.Random(seed), 0
    for trial in range(1, TRIALS + 1):
        number, lines = str(draw.randrange(10**5, 10**6)), [FILLER] * (int(context) // FILLER_TOKENS)
        lines.insert(draw.randrange(len(lines)), f"The secret number is {number}.")
        found += number in complete(model, " ".join(lines) + "\nAs was said above, the secret number is")
        Path(os.environ["FLEETD_PROGRESS"]).write_text(f"{trial}/{TRIALS}")
    print(json.dumps({"recall": found / TRIALS}))


if __name__ == "__main__":
    main(*sys.argv[1:])
