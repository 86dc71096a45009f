"""Small models as sentence-transformers saves them, and rows to train them on."""

import json

import numpy as np
import torch
from conftest import WORDS, write_table

NO_DROPOUT = ["model.options.hidden_dropout_prob=0", "model.options.attention_probs_dropout_prob=0"]
PROMPTS = {"query": "w1 w2 w3 ", "document": "w4 "}


def triplets(count, seed):
    """Of uneven lengths, and no text occurs twice. Every third row lacks its negative."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        anchor, more, negative = (" ".join(rng.choice(WORDS, rng.integers(4, most))) for most in (7, 30, 20))
        rows.append([anchor, f"{anchor} {more}", negative if index % 3 else ""])
    return rows


def write_triplets(root, **splits):
    for split, rows in splits.items():
        write_table(root / f"{split}.csv", rows, ("anchor", "positive", "negative"))
    return root


def embedding_job(model, root):
    """Its epoch has global batches of 12, 12 and 5."""
    write_triplets(root, train=triplets(29, 0), val=triplets(17, 1))
    data = [f"data.root={root}", "data.global_batch_size=12", "data.micro_batch_tokens=256"]
    return ["task=embedding", f"model.name={model}", *data, "optimizer.lr=3e-3", "trainer.max_epochs=2"]


def publish(base, folder, pooling="mean", layers=(), include_prompt=True, **options):
    """`layers` are the names and arguments of the modules that follow the pooling."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    transformer = modules.Transformer(str(base))
    pooled = modules.Pooling(transformer.get_embedding_dimension(), pooling, include_prompt)
    others = [getattr(modules, name)(*arguments) for name, *arguments in layers]
    model = SentenceTransformer(modules=[transformer, pooled, *others], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
