"""The text classifiers that the benchmarks fine-tune. Each is trained once, and kept.

python benchmarks/text_teachers.py
"""

from pathlib import Path

import pandas as pd
import torch
import transformers
from commands import HERE, MINILM
from tables import data_folder

from paring.train.devices import working

EPOCHS = {"agnews": 1, "banking77": 3}
ROWS_IN_A_BATCH, RATE, HEAD_RATE = 32, 1.5e-4, 3e-3


def text_teacher(name: str) -> Path:
    """MiniLM with a new head, fine-tuned on that data set's training file."""
    folder = HERE / "work" / "teachers" / name
    if folder.exists():
        return folder
    torch.manual_seed(0)
    table = pd.read_csv(data_folder() / "text" / name / "train.csv.gz")
    labels, classes = pd.factorize(table.label, sort=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, id2label=dict(enumerate(map(str, classes)))
    ).train()
    model.base_model.embeddings.requires_grad_(False)
    groups = [{"params": model.base_model.parameters()}, {"params": model.classifier.parameters(), "lr": HEAD_RATE}]
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)
    batches = [batch for _ in range(EPOCHS[name]) for batch in _batches(torch.tensor(table.text.str.len().to_numpy()))]
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    with working(None):
        for rows in batches:
            inputs = tokenizer(list(table.text[rows]), padding=True, truncation=True, return_tensors="pt")
            model(**inputs, labels=torch.tensor(labels[rows])).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _batches(lengths: torch.Tensor) -> list[list[int]]:
    """One epoch, in batches of similar length."""
    batches = (lengths * (1 + 0.2 * torch.rand(len(lengths)))).argsort().split(ROWS_IN_A_BATCH)
    return [batches[number].tolist() for number in torch.randperm(len(batches))]


if __name__ == "__main__":
    for name in EPOCHS:
        print(text_teacher(name))
