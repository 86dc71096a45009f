"""Using the libraries once in the server that forks the ranks, so that no rank pays for their first use.

No job of samestep's runs here, so it has no state to hand down. Nor does a backward pass, which would fix the number of
autograd's devices before the stand-in GPU is there.
"""

import tempfile
import warnings

import chardet
import lightning
import timm
import torch
import torchmetrics
import tqdm
import transformers

from samestep.config.checks import check
from samestep.config.compose import compose
from samestep.distributed.hardware import sees_gpus
from samestep.settings import keys_read

SIZES = {"vocab_size": 8, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


class Idle(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.model = timm.create_model("test_resnet", num_classes=3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch):
        for weight in self.parameters():
            weight.grad = torch.zeros_like(weight)
        self.optimizers().step()

    def validation_step(self, batch):
        self.accuracy(self.model(batch), torch.tensor([0, 1]))


def use_lightning(folder):
    loader = torch.utils.data.DataLoader(torch.zeros(8, 3, 16, 16), batch_size=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=folder, **quiet)
    trainer.fit(Idle(), loader, loader)
    torch.load(trainer.checkpoint_callback.best_model_path, weights_only=True)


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
    if sees_gpus():  # Lightning would start CUDA.
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # No thread survives a fork: neither OpenMP's, nor the one that watches progress bars.
    tqdm.tqdm.monitor_interval = 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        use_lightning(folder)
        use_transformers(folder)
    torch.set_num_threads(threads)
