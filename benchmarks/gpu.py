"""samestep on this machine's GPUs, beside stock Lightning and a tuned loop. It makes its own data and models.

python benchmarks/gpu.py [images] [texts] [language] [--rounds 3] [--steps 40] [--output runs/bench-gpu.md]

Each GPU keeps its batch as GPUs are added. Contenders take turns. A ratio is taken within each round, and a figure is
the median of the rounds, with their least and greatest. The first epoch pays for each new shape, so it is shown too.
"""

import argparse
import csv
import os
import platform
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import gpu_peers
import numpy as np
import psutil
import torch
import transformers
from photos import write_photos
from racing import SERVER, launch

from samestep import cli
from samestep.distributed import cores, hardware
from samestep.distributed.settings import DeviceSettings
from samestep.distributed.topology import Topology
from samestep.errors import UserError
from samestep.run.directory import versions

PRELOADED = ["gpu_peers", "samestep.run.train", "transformers.models.bert.modeling_bert"]
Job = gpu_peers.Images | gpu_peers.Texts
Speeds = dict[tuple[str, int], list[np.ndarray]]  # by contender and GPUs: in each round, samples a second in each epoch
OURS = "samestep"
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}


def samestep(job: Job, *settings: str) -> None:
    """With its defaults: monitor, watchdog and TensorBoard."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    data = [f"data.root={job.root}", f"data.global_batch_size={job.batch * ranks}", f"data.num_workers={job.workers}"]
    trainer = ["precision=bf16-mixed", "max_epochs=2", "limit_val_batches=0", "enable_checkpointing=false"]
    trainer += ["accelerator=gpu", f"devices={ranks}", "gradient_clip_val=null"]
    own = ["run_dir=run", "+callbacks.ends._target_=gpu_peers.Epochs", *(f"trainer.{each}" for each in trainer)]
    code = cli.run(["train", *job.settings(), *data, *own, *settings])
    if code:
        sys.exit(code)


CONTENDERS: dict[str, Callable[[Job], None]] = {
    OURS: samestep,
    "samestep, not deterministic": lambda job: samestep(job, "trainer.deterministic=false"),
    "stock Lightning": gpu_peers.stock_lightning,
    "tuned loop": gpu_peers.tuned_loop,
}


def _contend(name: str, job: Job) -> float:
    CONTENDERS[name](job)
    seconds = np.diff(gpu_peers.Epochs.moments)
    if os.environ.get("RANK", "0") == "0":
        np.save(job.root / "seconds.npy", seconds)
    return seconds.sum()


def images(folder: Path, gpus: int, steps: int, small: bool) -> Job:
    """256 JPEG files of ImageNet's usual size, each under as many names as an epoch needs."""
    workers = cores.workers("auto", Topology(local_size=gpus, size=gpus), torch.accelerator.current_accelerator())
    job = gpu_peers.Images(folder, *(("resnet18", 32, 2, 0) if small else ("resnet152", 224, 64, workers)))
    photos = sorted(write_photos(folder / "val", 4 if small else 256).glob("*/*"))
    for number in range(steps * job.batch * gpus):
        path = folder / "train" / f"class{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(photos[number % len(photos)])
    return job


def texts(folder: Path, gpus: int, steps: int, small: bool) -> Job:
    """BERT-base with random weights."""
    job = gpu_peers.Texts(folder, folder / "model", 2 if small else 64)
    _write_texts(job, transformers.BertConfig(**(TINY if small else {})), rows=steps * job.batch * gpus)
    return job


def language(folder: Path, gpus: int, steps: int, small: bool) -> Job:
    """A Llama with the layers of SmolLM2-135M, and random weights."""
    job = gpu_peers.Language(folder, folder / "model", 2 if small else 32)
    config = transformers.LlamaConfig(**(TINY if small else SMOL), pad_token_id=0, eos_token_id=3)
    _write_texts(job, config, rows=steps * job.batch * gpus)
    return job


def _write_texts(job: gpu_peers.Texts, config: transformers.PretrainedConfig, rows: int) -> None:
    """The rows' lengths are log-normal around 80 tokens, and are cut at 256."""
    config.save_pretrained(job.model)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(config.vocab_size - 5))]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, eos_token="[SEP]").save_pretrained(job.model)
    rng = np.random.default_rng(0)
    for split, count in [("train", rows), ("val", 2)]:
        lengths = np.ceil(rng.lognormal(np.log(80), 0.7, count)).astype(int)
        lines = [" ".join(words[index] for index in rng.integers(5, len(words), length)) for length in lengths]
        with (job.root / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((row, number % 2) for number, row in enumerate(lines))])


def race(make: Callable[..., Job], counts: list[int], args: argparse.Namespace) -> Speeds:
    """All contenders run on one GPU and on all of them, and samestep also on the counts in between."""
    speeds: Speeds = {}
    for gpus in counts:
        names = list(CONTENDERS) if gpus in (counts[0], counts[-1]) else [OURS]
        speeds |= {(name, gpus): [] for name in names}
        with tempfile.TemporaryDirectory() as folder:
            job = make(Path(folder), gpus, args.steps, args.small)
            for turn in range(args.rounds):
                for name in names[turn % len(names) :] + names[: turn % len(names)]:
                    launch(partial(_contend, name, job), ranks=gpus)
                    speeds[name, gpus].append(args.steps * job.batch * gpus / np.load(job.root / "seconds.npy"))
                    speed = speeds[name, gpus][-1][1]
                    print(f"{make.__name__} on {gpus}, round {turn + 1}, {name}: {speed:,.1f} samples/s", flush=True)
    return speeds


def table(speeds: Speeds) -> str:
    def spread(values: np.ndarray, form: str) -> str:
        return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    lines = ["| GPUs | Contender | Samples/s, epoch 1 | Epoch 2 | samestep / this | Speed-up over one GPU |"]
    lines.append("|---|---|---|---|---|---|")
    for (name, gpus), rounds in speeds.items():
        first, second = np.transpose(rounds)
        ratios = np.transpose(speeds[OURS, gpus])[1] / second
        gain = median(second) / median(np.transpose(speeds[name, 1])[1])
        cells = [gpus, name, spread(first, ",.0f"), spread(second, ",.0f")]
        cells.append("" if name == OURS else spread(ratios, ".2f"))
        lines.append(f"| {' | '.join(map(str, cells))} | {f'{gain:.2f} ({gain / gpus:.0%})' if gpus > 1 else ''} |")
    return "\n".join(lines)


def describe_machine(count: int) -> str:
    kind = torch.accelerator.current_accelerator().type
    names = sorted({hardware.device_name(torch.device(kind, index)) for index in range(count)})
    drivers = [f"driver {card.driver}" for card in hardware.cards()[:1]]
    memory = psutil.virtual_memory().total / 2**30
    host = f"{cores.cores_per_rank(Topology())} {platform.machine()} cores, {memory:.0f} GiB"
    libraries = [f"{name} {versions()[name]}" for name in ("lightning", "transformers")]
    return "; ".join([f"{count} x {' and '.join(names)}", *drivers, host, hardware.installed(), *libraries])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=["images", "texts", "language"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40, help="in an epoch")
    parser.add_argument("--small", action="store_true", help="tiny models, which only show that it runs")
    parser.add_argument("--output", type=Path, default=Path("runs/bench-gpu.md"))
    args = parser.parse_args()
    jobs = {"images": (images, "ResNet152 at 224 px, 64 images a GPU"), "texts": (texts, "BERT-base, 64 rows a GPU")}
    jobs["language"] = language, "A Llama of 30 layers, 32 rows a GPU"
    if set(args.jobs) - set(jobs):
        parser.error(f"the jobs are {', '.join(jobs)}")
    # Ranks are forked, so the libraries that they import must not start CUDA.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)  # Even under srun, it starts its own ranks.
    SERVER.set_forkserver_preload(PRELOADED)
    try:
        most = hardware.gpus(DeviceSettings({}))
    except UserError as error:
        sys.exit(f"error: {error}")
    if not most:
        sys.exit("error: torch finds no GPU here. `make bench` measures on the CPU.")
    counts = sorted({most, *(2**power for power in range(most.bit_length()))})
    parts = [f"{describe_machine(most)}. In bf16-mixed, over {args.rounds} rounds of {args.steps} steps."]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for name in args.jobs:
        make, title = jobs[name]
        parts += [f"**{f'Tiny {name}' if args.small else title}**", table(race(make, counts, args))]
        args.output.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print("", *parts, f"written to {args.output}", sep="\n\n")


if __name__ == "__main__":
    main()
