"""Data for task.problem=multilabel and regression."""

import numpy as np
from conftest import WORDS, write_images, write_table

LABELS = ["anger", "joy", "love", "mixed, or both"]


def label_sets(count, seed):
    """Texts in which each of their labels has a word. Some have no label."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        own = np.flatnonzero(rng.random(len(LABELS)) < 0.4)
        words = [*rng.choice(WORDS[4:], rng.integers(1, 9)), *[WORDS[number] for number in own] * 2]
        rows.append((" ".join(rng.permutation(words)), [LABELS[number] for number in own]))
    return rows


def pair_numbers(count, seed, scale):
    """Two texts, and a number that follows from how often the second says w0. Many are equal."""
    rng, rows = np.random.default_rng(seed), []
    for times in rng.integers(0, 6, count).tolist():
        second = rng.permutation([WORDS[0]] * times + [WORDS[1]] * (5 - times))
        rows.append((" ".join(rng.choice(WORDS[2:], rng.integers(1, 6))), " ".join(second), (10 + times) * scale))
    return rows


def image_numbers(root):
    """Tables that give each image a price by its colour."""
    for split, count in [("train", 29), ("val", 11)]:
        paths = sorted(write_images(root / f"images{count}", count, count).rglob("*.*"))
        rows = [(path.relative_to(root), 2e5 + 1e5 * (int(path.stem) % 3) + int(path.stem)) for path in paths]
        write_table(root / f"{split}.csv", rows, ("image", "label"))
    return root
