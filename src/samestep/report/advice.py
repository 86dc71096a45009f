"""From each rank's figures to what a person should change."""

from statistics import mean, median
from typing import Any

from samestep.report.rounding import rounded

PARTS = {
    "data": "data wait",
    "compute": "compute",
    "waiting": "waiting for other ranks",
    "optimizer": "optimizer",
    "other": "logging and callbacks",
}
LEAST_STEPS = 8
# These speak of time alone, so that nobody takes them for a verdict on the model.
NO_ALARM = "no bottleneck was found in data loading, padding or any one rank."
TOO_FEW_STEPS = "too few steps were timed to tell where time is lost."
# Above these, an alarm.
SLOW_RANK = 0.2  # how much longer a rank is busy than the others
DATA = 0.2  # this and the next: shares of a step
WAITING = 0.35
PADDING = 0.25  # a share of the tokens
SKEW = 3.0  # a rank's own gradient against the others'

Ranks = list[dict[str, Any]]


def share(rank: dict[str, Any], part: str) -> float:
    return rank["seconds"][part] / sum(rank["seconds"].values())


def alarms(ranks: Ranks, bucketed: bool, crowded: bool) -> dict[str, str]:
    """A sentence for each kind of trouble that is found."""
    if ranks[0]["steps"] < LEAST_STEPS:
        return {}
    found = {"rank": _slow_rank(ranks, crowded), "data": _slow_data(ranks), "padding": _padding(ranks, bucketed)}
    waiting = min(share(rank, "waiting") for rank in ranks)
    if waiting > WAITING and not crowded and not any(found.values()):
        found["network"] = (
            f"{waiting:.0%} of the step waits for the gradient's all-reduce: raise data.global_batch_size or set "
            "strategy.compression=bf16. `samestep doctor` measures the network."
        )
    return {kind: text for kind, text in (found | {"skew": _skew(ranks)}).items() if text}


def summary(ranks: Ranks, found: dict[str, str]) -> list[str]:
    step = mean(sum(rank["seconds"].values()) for rank in ranks)
    shares = {name: mean(share(rank, part) for rank in ranks) for part, name in PARTS.items()}
    parts = ", ".join(f"{value:.0%} {name}" for name, value in shares.items() if value >= 0.005)
    no_alarm = NO_ALARM if ranks[0]["steps"] >= LEAST_STEPS else TOO_FEW_STEPS
    return [f"a step takes {rounded(step * 1000)} ms: {parts}.", *(found.values() or [no_alarm])]


def in_present_words(sentence: str) -> str:
    """For the verdict in a monitor.json that an earlier release wrote."""
    return {"nothing holds this run back.": NO_ALARM, "too few steps to judge.": TOO_FEW_STEPS}.get(sentence, sentence)


def _outlier(values: list[float]) -> tuple[int, float]:
    """The largest value's position, and its ratio to the median of the others."""
    position = max(range(len(values)), key=values.__getitem__)
    usual = median(values[:position] + values[position + 1 :] or values)
    return position, values[position] / usual if usual else 1.0


def _slow_rank(ranks: Ranks, crowded: bool) -> str | None:
    working = [number for number, rank in enumerate(ranks) if rank["work"]]  # There may be more ranks than K.
    busy = [sum(ranks[number]["seconds"][part] for part in ("compute", "optimizer", "other")) for number in working]
    position, ratio = _outlier(busy)
    slowest = working[position]
    lost = busy[position] * (1 - 1 / ratio) / sum(ranks[slowest]["seconds"].values())
    if ratio < 1 + SLOW_RANK * (3 if crowded else 1) or lost < SLOW_RANK / 2:
        return None
    text = f"rank {slowest} on {ranks[slowest]['host']} is {ratio - 1:.0%} slower than the rest"
    more = ranks[slowest]["work"] / median(ranks[number]["work"] for number in working if number != slowest)
    if more - 1 > (ratio - 1) / 2:
        return f"{text}, with {more - 1:.0%} more work: raise data.global_batch_size, or lower trainer.devices."
    return f"{text}: look for another process on its device, or throttling. trainer.devices=[...] can leave a GPU out."


def _slow_data(ranks: Ranks) -> str | None:
    shares = [share(rank, "data") for rank in ranks]
    worst, ratio = _outlier(shares)
    if shares[worst] <= DATA:
        return None
    where = f" on rank {worst} ({ranks[worst]['host']})" if ratio > 2 else ""
    advice = "raise data.num_workers or, for image files and shards, set data.cache_dir"
    return f"{shares[worst]:.0%} of the step waits for data{where}: {advice}."


def _padding(ranks: Ranks, bucketed: bool) -> str | None:
    padding = sum((rank["padding"] or 0) * rank["work"] for rank in ranks) / (sum(rank["work"] for rank in ranks) or 1)
    if padding <= PADDING:
        return None
    advice = "set sampler=bucketed"
    if bucketed:
        advice = "raise trainer.accumulate_grad_batches or sampler.pool, or lower data.micro_batch_tokens"
    return f"{padding:.0%} of the tokens are padding: {advice}."


def _skew(ranks: Ranks) -> str | None:
    worst, ratio = _outlier([rank["grad_norm"] or 0.0 for rank in ranks])
    if ratio < SKEW or ranks[worst]["grad_norm_samples"] < 4:
        return None
    return (
        f"rank {worst}'s own gradient is {ratio:.1f}x the others': check its copy of data.root, and its shards' labels."
    )
