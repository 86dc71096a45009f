"""A LightningModule and a DataModule that take secrets, and are as careless with them as people's are."""

import dataclasses
import hashlib
import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


def proof(secret):
    """Shows in the output which value has arrived, without being that value."""
    return "got " + hashlib.sha256(str(secret).encode()).hexdigest()[:10]


class Module(lightning.LightningModule):
    def __init__(self, api_key, pad_token="<pad>", max_new_tokens=4, **more):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(3, 1)
        print(proof(api_key), "with", api_key, more)
        print("connecting with", api_key, file=sys.stderr)

    def on_train_start(self):
        print("logged in with", self.hparams.api_key)
        self.logger.log_hyperparams({"access_token": self.hparams.api_key})

    def training_step(self, batch):
        if self.hparams.get("fail"):
            raise PermissionError(f"the service refused {self.hparams.api_key}")
        return (self.layer(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", (self.layer(batch[0]) - batch[1]).square().mean())

    def predict_step(self, batch):
        return self.layer(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@dataclasses.dataclass
class Service:
    api_key: str


class Encoder(torch.nn.Linear):
    def __init__(self, password):
        super().__init__(2, 2)
        self.login = {"user": "me", "password": password}


class Masked(Module):
    """It has a mask from the start, and one that its first step makes."""

    def __init__(self, api_key, **more):
        super().__init__(api_key, **more)
        self.register_buffer("banned", torch.tensor([0, -torch.inf]))
        self.register_buffer("causal", torch.empty(0))

    def on_train_start(self):
        self.logger.log_hyperparams(self.hparams)

    def on_train_batch_start(self, *_):
        self.causal = torch.full((2, 2), -torch.inf).triu(1)

    def on_load_checkpoint(self, checkpoint):
        self.causal = torch.zeros(2, 2)


def classifier(num_classes, api_key):
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, num_classes))


class Data(lightning.LightningDataModule):
    def __init__(self, password, headers=None):
        super().__init__()
        self.save_hyperparameters()
        self.password = password
        print(proof(password))

    def setup(self, stage):
        self.address = f"postgresql://me:{self.password}@db/rows"

    def train_dataloader(self):
        inputs = torch.arange(24.0).view(8, 3) / 24
        return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=4)

    val_dataloader = predict_dataloader = train_dataloader
