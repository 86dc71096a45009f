"""Jobs whose layers and batches are as wide as real ones. The weights are random, and some have fewer layers."""

import numpy as np
import transformers
from conftest import WORDS, write_images, write_table

IMAGES = {"resnet": "resnet152", "vit": "timm/vit_small_patch16_224", "convnext": "timm/convnext_tiny"}
DECODER = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 2, "vocab_size": 32000}
DECODER |= {"num_attention_heads": 9, "num_key_value_heads": 3, "pad_token_id": 0, "eos_token_id": 3}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
NAMES = (*IMAGES, "bert", "bert-float32", "llama", "experts")


def job(name, bert, folder):
    """`bert` is a folder with a tokenizer."""
    settings = [f"data.root={folder}/data", "data.global_batch_size=64", "model.pretrained=false"]
    settings.append(f"trainer.precision={'32-true' if 'float32' in name else 'bf16-mixed'}")
    if name in IMAGES:
        write_images(folder / "data/train", 128, 0)
        write_images(folder / "data/val", 40, 1)
        return [*settings, f"model.name={IMAGES[name]}", "data.image_size=224", "optimizer=sgd"]

    rng = np.random.default_rng(0)
    for split, count in [("train", 128), ("val", 40)]:
        texts = [" ".join(rng.choice(WORDS, length)) for length in rng.integers(100, 500, count)]
        write_table(folder / f"data/{split}.csv", [(text, number % 2) for number, text in enumerate(texts)])
    transformers.AutoTokenizer.from_pretrained(bert, eos_token="[SEP]").save_pretrained(folder / "model")
    settings += [f"model.name={folder}/model", "data.max_length=512"]
    if name.startswith("bert"):
        transformers.BertConfig(num_hidden_layers=2).save_pretrained(folder / "model")
        return [*settings, "task=text_classification"]
    if name == "llama":
        transformers.LlamaConfig(**DECODER).save_pretrained(folder / "model")
    else:
        transformers.Qwen3MoeConfig(**DECODER, **EXPERTS).save_pretrained(folder / "model")
    return [*settings, "task=causal_lm", "task.format=text"]
