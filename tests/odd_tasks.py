"""Text classifiers with a planted habit or fault."""

import os
import time
from pathlib import Path

import numpy as np
import torch

from samestep.data import tokens
from samestep.tasks.text_classification import TextClassification


class Oracle(TextClassification):
    """Says class 0 for a text that starts with w0, and class 1 for any other."""

    def forward(self, inputs):
        first = (inputs["input_ids"][:, 1] == self.source.tokenizer.convert_tokens_to_ids("w0")).float()
        return 0 * super().forward(inputs) + torch.stack([first, 1 - first], 1)


class PerToken(TextClassification):
    """Weighs each row by its tokens, as a language model does."""

    def measure(self, batch):
        inputs, classes = batch
        tokens = inputs["attention_mask"].sum(1)
        losses = torch.nn.functional.cross_entropy(self(inputs), classes, reduction="none")
        return super().measure(batch)._replace(loss=(losses * tokens).sum(), weight=tokens.sum())


class Worsening(TextClassification):
    """Its validation loss is lowest after the second epoch of three steps."""

    def measure(self, batch):
        outcome = super().measure(batch)
        penalty = 0 if self.training else 10 * abs(self.global_step - 6) * outcome.weight
        return outcome._replace(loss=outcome.loss + penalty)


class Unseeded(TextClassification):
    def forward(self, inputs):
        return super().forward(inputs) * np.random.default_rng().uniform(0.9, 1.1)


class Averaging(TextClassification):
    def measure(self, batch):
        outcome = super().measure(batch)
        return outcome._replace(loss=outcome.loss / outcome.weight, weight=1)


class Counting(TextClassification):
    def read(self, split):
        samples = super().read(split)
        if samples:
            load = samples.load
            samples.load = lambda index, augment: print("loaded for training" * augment) or load(index, augment)
        return samples


class Forgetful(TextClassification):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls


class Telling(TextClassification):
    def build_model(self, pretrained):
        model = super().build_model(pretrained)
        print("built on", {weight.device.type for weight in model.parameters()}, flush=True)
        return model


class Laborious(TextClassification):
    """Its table takes seven seconds to read."""

    def _tokenise(self, source, labelled):
        def rows():
            print("slowly", flush=True)
            for _ in range(70):
                Path(os.devnull).write_bytes(bytes(100_000))
                time.sleep(0.1)
            yield from source.rows()

        tokens.REPORT_EVERY = 1
        return super()._tokenise(source._replace(rows=rows), labelled)
