"""Fine-tunes SmolLM2-135M on packed documents, with Raddle's attention and with the eager one.

Each step packs several documents into one row. Their positions start again from 0, which tells
Transformers that none may see another. The two runs' losses must agree.
"""

import argparse
import random

import torch
from smollm2 import MODEL, TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer

import raddle

DOCUMENTS_IN_A_ROW, LOSS_LIMIT = 3, 0.01


def packed(documents: list[list[int]], device: str) -> dict[str, torch.Tensor]:
    ids = torch.tensor([[token for each in documents for token in each]], device=device)
    positions = torch.cat([torch.arange(len(each), device=device) for each in documents])[None]
    # No document predicts the first token of the next.
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def losses_of(attention: str, rows: list[dict[str, torch.Tensor]]) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation=attention
    )
    model = model.to(rows[0]["input_ids"].device).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True), []
    for row in rows:
        loss = model(**row, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    raddle.hf.register()
    tokenizer, draw = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    sentences = [tokenizer(sentence).input_ids for sentence in TEXT.split(". ")[:-1]]
    rows = [
        packed(draw.sample(sentences, DOCUMENTS_IN_A_ROW), given.device) for _ in range(given.steps)
    ]
    ours, theirs = losses_of("raddle", rows), losses_of("eager", rows)
    print("step  Raddle   eager")
    for step, (own, other) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{step:4}  {own:.4f}  {other:.4f}")
    gap = max(abs(own - other) for own, other in zip(ours, theirs, strict=True))
    print(f"the losses differ by at most {gap:.1e}, after {raddle.stats().launches} launches")
    if not gap < LOSS_LIMIT:
        raise SystemExit("that is too much")


if __name__ == "__main__":
    main()
