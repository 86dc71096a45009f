"""Writes small samples of all that a release stores, with that release's own code and command line.

    .venv/bin/python tests/release/make_samples.py c78a0b3

The samples of a release are written once and never again: test_release.py holds later code to them.
Every model is a few thousand random weights, and all data is random, so nothing is downloaded.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path("/tmp/samestep-samples")  # Runs store absolute paths, so they are made in a place that is nobody's.
CODE, OUT = WORK / "code", WORK / "samples"
PYTHON = WORK / "venv" / "bin" / "python"

EXACT = "trainer.precision=64-true trainer.log_every_n_steps=1"  # float64 gives like numbers on any processor
SHORT = "data.global_batch_size=12 trainer.max_epochs=2"
RESNET = "model.name=timm/test_resnet model.pretrained=false data.image_size=48 model.options.drop_rate=0.3"
RESNET += " model.options.channels=[4,4,4,8] model.options.stem_width=4"
STOP = "+callbacks.stop={_target_:probes.Fault,action:SIGTERM,step:3}"  # after step 4, one into the second epoch
# No run has data.augment=strong: TrivialAugment rounds its float32 magnitudes differently on different processors.
JOBS = {  # for each run, its settings and what it predicts on
    "image": (
        f"{RESNET} data.root=data/photos data.val_fraction=0.2 data.augment=basic data.random_erasing=0.5 "
        f"task.mixup=0.2 task.cutmix=1.0 model.ema_decay=0.9 trainer.accumulate_grad_batches=2 {SHORT}",
        "data/photos/test",
    ),
    "text": (
        "task=text_classification model.name=models/bert data.root=data/reviews optimizer.lr=0.03 logger=csv "
        "callbacks=early_stopping callbacks.early_stopping.patience=2 callbacks.early_stopping.min_delta=1.0 "
        "data.global_batch_size=12 trainer.max_epochs=5",
        "data/reviews/val.csv",
    ),
    "causal_lm": (
        "task=causal_lm model.name=models/gpt data.root=data/chats model.lora=true model.lora_options.r=2 "
        f"optimizer.lr=0.01 task.max_new_tokens=6 {SHORT}",
        "data/chats/val.jsonl",
    ),
    "fsdp": (
        f"{RESNET} data.root=data/shards optimizer=adamw strategy=fsdp trainer.devices=2 data.shard_streams=2 "
        f"data.shard_window=2 {SHORT}",
        "data/photos/test",
    ),
    "example": ("task=regression model.width=8 data.global_batch_size=140 trainer.max_epochs=2", None),
    "own": (
        "task=regression task._target_=own_task.Drawn model.width=8 data.val_fraction=0.2 "
        f"trainer.precision=32-true {SHORT}",
        None,
    ),
}
SWEEP = "-m task=regression model.width=8 trainer.max_epochs=1 logger=none optimizer.lr=1e-2,1e-3 hydra.sweep.dir=sweep"
CUT = "task=regression model.width=8 trainer.max_epochs=1 logger=none trainer.max_time=00:00:00:02"
DAWDLE = "+callbacks.dawdle={_target_:probes.Dawdle,seconds:0.5}"
SHARD = "input=data/photos shard.size=20kB shard.workers=1"
OWN_TASK = '''"""A task of a user's own, beside the config. It draws its data, and has the default fingerprint."""

import torch

from samestep.data.samples import Samples
from samestep.tasks.regression import Regression, Rows


class DrawnRows(Rows):
    fingerprint = Samples.fingerprint


class Drawn(Regression):
    def read(self, split):
        self.card["scaling"] = [[4.0] * 4, [3.0] * 4]
        rows = self.card.setdefault("rows", torch.randint(9, (36, 4)))
        return DrawnRows(rows.numpy()) if split == "train" else None
'''


def samestep(command, settings, code=0):
    print("samestep", command, settings, flush=True)
    done = subprocess.run([PYTHON, "-m", "samestep", command, *settings.split()], capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr


def write_inputs():
    import conftest
    import tokenizers
    import torch
    import transformers

    for split, count in [("train", 36), ("test", 6)]:
        conftest.write_images(Path("data/photos", split), count, count)
    for split, count in [("train", 29), ("val", 11), ("test", 7)]:
        conftest.write_table(Path(f"data/reviews/{split}.csv"), conftest.random_rows(count, count))
    Path("data/chats").mkdir()
    for split, count in [("train", 29), ("val", 5)]:
        pairs = conftest.random_pairs(count, count)
        chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairs]
        Path(f"data/chats/{split}.jsonl").write_text("".join(json.dumps({"messages": m}) + "\n" for m in chats))

    torch.manual_seed(0)
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *conftest.WORDS])}
    transformers.BertTokenizer(vocab=words).save_pretrained("models/bert")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=48, **sizes)
    transformers.BertModel(config).save_pretrained("models/bert")

    words = {word: index for index, word in enumerate(["<end>", "<unk>", "<user>", "<assistant>", *conftest.WORDS])}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>", chat_template=conftest.CHAT)
    fast.save_pretrained("models/gpt")
    sizes = {"n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(words), **sizes)).save_pretrained("models/gpt")


def write_run(name, settings, inputs):
    """The stopped run, what the release makes of it, and how the release's unbroken run ends."""
    from launching import Run
    from safetensors.torch import save_file

    expected, unbroken = Path("expected", name), Run(0, "", WORK / "unbroken" / name)
    samestep("train", f"{settings} {STOP} run_dir=stopped/{name}", code=75)
    samestep("train", f"{settings} run_dir={unbroken.path}")
    samestep("eval", f"ckpt_path=stopped/{name} run_dir={WORK / 'eval' / name}")
    expected.mkdir(parents=True)
    shutil.copy(WORK / "eval" / name / "result.json", expected / "eval.json")
    for file in ("result.json", "metrics.jsonl"):
        shutil.copy(unbroken.path / file, expected)
    weights = {key: tensor.contiguous().clone() for key, tensor in unbroken.weights.items()}
    best = unbroken.path / "checkpoints" / "best.ckpt"
    save_file(weights, expected / "weights.safetensors", {"best_step": str(step_of(best))})
    if inputs:
        output = f"output={expected}/predictions.csv run_dir={WORK / 'predict' / name}"
        samestep("predict", f"ckpt_path=stopped/{name} input={inputs} {output}")
        samestep("export", f"ckpt_path=stopped/{name} output={expected}/export")


def step_of(path):
    import torch

    return torch.load(path / "meta.pt" if path.is_dir() else path)["global_step"]


def documented_commands():
    """The settings of each command line in the manual, with the values that they compose to."""
    from samestep.run.compose import expand

    found = {}
    for page in (CODE / "README.md", *sorted(CODE.glob("docs/*.md"))):
        for block in re.findall(r"(?s)```bash\n(.*?)```", page.read_text()):
            for line in block.replace("\\\n", "").splitlines():
                words = shlex.split(line, comments=True)
                if {"samestep", "train.py", "scripts/train.sbatch", "scripts/run_on_hosts.py"} & set(words):
                    settings = [word for word in words if re.match(r"[a-z][\w.]*=|-m$", word)]
                    if "task.max_new_tokens=64" in settings:  # `predict` takes the task from its checkpoint.
                        settings.insert(0, "task=causal_lm")
                    found[" ".join(settings)] = [job.config.flat() for job in expand(settings)]
    return found


def main(commit):
    os.chdir(OUT)
    write_inputs()
    Path("example/task").mkdir(parents=True)
    shutil.copy(CODE / "docs/example/regression.py", "example")
    shutil.copy(CODE / "docs/example/regression.yaml", "example/task")
    shutil.copy(CODE / "docs/from-ddp.md", "example/from-ddp.txt")
    Path("own_task.py").write_text(OWN_TASK)
    samestep("shard", f"{SHARD} output=data/shards")
    runs = {}
    for name, (own, inputs) in JOBS.items():
        settings = " ".join({word.partition("=")[0]: word for word in f"{EXACT} {own}".split()}.values())
        write_run(name, settings, inputs)
        runs[name] = {"settings": settings, "input": inputs}
    samestep("train", f"{EXACT} {SWEEP}")
    samestep("train", f"{EXACT} {CUT} {DAWDLE} run_dir=cut")
    about = {"commit": commit, "runs": runs, "shard": SHARD}
    about |= {"sweep": f"{EXACT} {SWEEP}", "cut": f"{EXACT} {CUT} {DAWDLE}"}
    Path("samples.json").write_text(json.dumps(about, indent=1) + "\n")
    lines = (json.dumps({"settings": key, "jobs": jobs}) + "\n" for key, jobs in documented_commands().items())
    Path("commands.jsonl").write_text("".join(lines))

    # Heartbeats and logs hold the paths of the machine's Python, and no command reads an earlier job's.
    shutil.copytree(OUT, HERE / commit, ignore=shutil.ignore_patterns(".ranks", "logs", "runs", "__pycache__"))
    for path in filter(Path.is_file, (HERE / commit).rglob("*")):
        assert not any(str(own).encode() in path.read_bytes() for own in (HERE.parents[1], sys.base_prefix)), path


def start(commit):
    """Unpack the release, and run this script again with the release's package in the place of today's."""
    CODE.mkdir(parents=True)
    OUT.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=HERE.parents[1], capture_output=True, check=True)
    subprocess.run(["tar", "-x"], cwd=CODE, input=archive.stdout, check=True)
    shutil.copy(CODE / "docs/example/regression.py", CODE / "src/samestep/tasks")
    shutil.copy(CODE / "docs/example/regression.yaml", CODE / "conf/task")
    (WORK / "venv").symlink_to(sys.prefix)
    env = {"PYTHONPATH": f"{CODE / 'src'}:{CODE / 'tests'}", "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": f"{WORK}/cache"}
    try:
        subprocess.run([PYTHON, __file__, commit], env=os.environ | env, check=True)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    if Path(sys.executable) == PYTHON:
        main(sys.argv[1])
    else:
        start(sys.argv[1])
