"""Step efficiency of a table: real tokens / (ranks x the slowest rank's padded tokens), over an epoch.

python benchmarks/step_efficiency.py reviews/train.csv
"""

import argparse
from pathlib import Path

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler
from transformers import AutoTokenizer

from samestep.batching.sampler import BucketedDistributedSampler
from samestep.data.tables import Table
from samestep.report.console import table


def efficiency(lengths: np.ndarray, samplers: list) -> float:
    """`samplers` holds each rank's micro-batches, one for each step."""
    slowest = sum(max(len(part) * lengths[part].max() for part in step) for step in zip(*samplers, strict=True))
    return float(lengths.sum() / (len(samplers) * slowest))


def stock(lengths: np.ndarray, ranks: int, each: int, seed: int) -> list:
    return [BatchSampler(DistributedSampler(lengths, ranks, rank, seed=seed), each, False) for rank in range(ranks)]


def bucketed(lengths: np.ndarray, ranks: int, each: int, seed: int) -> list:
    return [
        BucketedDistributedSampler(lengths, lengths, ranks * each, num_replicas=ranks, rank=rank, seed=seed)
        for rank in range(ranks)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--column", default="text")
    parser.add_argument("--tokenizer", default="google/bert_uncased_L-2_H-128_A-2")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--layouts", nargs="+", default=["2x16", "4x32", "16x8", "16x32"], help="ranks x samples")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()

    texts = [text for (text,) in Table(args.table).rows(args.column)]
    ids = AutoTokenizer.from_pretrained(args.tokenizer)(texts, truncation=True, max_length=args.max_length)
    lengths = np.array([len(row) for row in ids["input_ids"]])
    rows: list[list] = [["ranks x samples", "DistributedSampler", "bucketed", "bucketed, worst seed"]]
    for layout in args.layouts:
        ranks, each = map(int, layout.split("x"))
        theirs, ours = (
            [efficiency(lengths, build(lengths, ranks, each, seed)) for seed in range(args.seeds)]
            for build in (stock, bucketed)
        )
        rows.append([layout, np.mean(theirs), np.mean(ours), min(ours)])
    print(f"{len(lengths)} rows, median {np.median(lengths):.0f} tokens, mean of {args.seeds} seeds\n{table(rows)}")


if __name__ == "__main__":
    main()
