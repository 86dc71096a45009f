"""The promises, on real ranks, for every task in conf/task. A new task runs with its own defaults."""

from pathlib import Path

import pytest
import transformers

from samestep.testing import Promises

QUICK = ["data.global_batch_size=12", "trainer.limit_val_batches=4", "optimizer.lr=3e-3", "model.pretrained=false"]
TINY = {"vocab_size": 57, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}


def tiny_model(folder, config):
    """A model that needs no download: its config, and a tokenizer that spells words letter by letter."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.DistilBertTokenizer(vocab=vocabulary, eos_token="[SEP]").save_pretrained(folder)
    config.save_pretrained(folder)
    return [f"model.name={folder}", "data.max_length=48", *QUICK]


class TestPromises(Promises):
    conf = Path(__file__).parents[1] / "conf"

    @pytest.fixture(scope="module")
    @classmethod
    def small(cls, task, tmp_path_factory):
        """Settings that shrink the tasks whose defaults are too large for a test."""
        folder = tmp_path_factory.mktemp("model")
        if task == "image_classification":
            return ["model.name=timm/test_resnet", "data.image_size=48", *QUICK]
        if task == "text_classification":
            return tiny_model(folder, transformers.DistilBertConfig(hidden_dim=32, **TINY))
        if task == "causal_lm":
            return tiny_model(folder, transformers.GPT2Config(bos_token_id=2, eos_token_id=3, **TINY))
        return []
