"""Using the libraries once in the server that forks the ranks, so that no rank pays for their first use.

No job runs here, so there is no state of samestep's to hand down. Nor does a Trainer, which would start CUDA.
"""

import tempfile
import warnings

import chardet
import torch
import tqdm
import transformers

from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.distributed.hardware import sees_gpus
from samestep.processes import in_child
from samestep.settings import keys_read

SIZES = {"vocab_size": 8, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


def use_transformers(folder):
    transformers.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3}).save_pretrained(folder)
    for config, kind in [
        (transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **SIZES), transformers.AutoModelForCausalLM),
        (transformers.BertConfig(intermediate_size=4, **SIZES), transformers.AutoModelForSequenceClassification),
    ]:
        kind.from_config(config).save_pretrained(folder)
        kind.from_pretrained(folder)(torch.tensor([[1, 2]]))
    transformers.AutoTokenizer.from_pretrained(folder)


def use_configs():
    """Hydra's parser and pydantic's validators are built at their first use."""
    for task in ("image_classification", "causal_lm"):
        check(compose([f"task={task}", "optimizer.lr=1e-3", "resume.allow=[data.root]"]), must_exist=())
    keys_read.clear()


def warm_up():
    chardet.detect(b"text,label")  # It loads its models.
    use_configs()
    if in_child(sees_gpus):  # transformers may start CUDA. The answer is cached, so it is not asked for here.
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # No thread survives a fork: neither OpenMP's, nor the one that watches progress bars.
    tqdm.tqdm.monitor_interval = 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        use_transformers(folder)
    torch.set_num_threads(threads)
