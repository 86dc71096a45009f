"""Sentences with entities, for the small BERT of conftest.py."""

import numpy as np
from conftest import WORDS

TYPES = ("person", "place", "creative-work")


def random_sentences(count, seed):
    """Of 1 to 60 words in IOB2. An entity's words tell its type, and a few other words become three tokens."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        words, tags = [], []
        while len(words) < [1, 60, 4, 9, 25][index % 5]:
            kind = rng.integers(6)
            if kind < len(TYPES):
                length = rng.integers(1, 5)
                words += [WORDS[2 * kind], *[WORDS[2 * kind + 1]] * (length - 1)]
                tags += [f"B-{TYPES[kind]}", *[f"I-{TYPES[kind]}"] * (length - 1)]
            else:
                words.append("-".join(rng.choice(WORDS[6:], 1 + (rng.random() < 0.2))))
                tags.append("O")
        rows.append((words, tags))
    return rows


def conll(rows, line="{}\t{}\n", gap="\n"):
    return "".join("".join(line.format(*pair) for pair in zip(*row, strict=True)) + gap for row in rows)


def entity_job(bert, root):
    """With dropout, and sentences of several windows. Its epoch has global batches of 12, 12 and 5."""
    for name, count in [("train", 29), ("dev", 11)]:
        (root / f"{name}.conll").write_text(conll(random_sentences(count, count)))
    model = ["task=token_classification", f"model.name={bert}", "optimizer.lr=3e-3", "data.max_length=16"]
    return [*model, f"data.root={root}", "data.global_batch_size=12", "trainer.max_epochs=2"]
