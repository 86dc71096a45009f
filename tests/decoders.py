"""Tiny models whose tokenizers and configs disagree in the ways that published ones do."""

from functools import cache

import tokenizers
import torch
import transformers
from conftest import CHAT, WORDS

from samestep.config.compose import compose
from samestep.run.assembling import assemble_new
from samestep.run.tasks import build_task

SPECIAL = ["<end>", "<unk>", "<user>", "<assistant>", "<pad>", "<spare>"]
VOCABULARY = [*WORDS, *SPECIAL]
END, UNK, USER, ASSISTANT, PAD, SPARE = range(len(WORDS), len(VOCABULARY))
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
OF_FAMILY = {
    "gpt2": {},
    "bloom": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "xlnet": {"d_inner": 32, "d_head": 16, "use_mems_eval": False},
    "gemma": {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16},
}


def tokenizer_of(added=(), special=SPECIAL, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(special)
    options = {"eos_token": "<end>", "chat_template": CHAT} | options
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options)
    tokenizer.add_tokens(list(added))
    return tokenizer


def save_model(folder, family, tokenizer, change=None, auto=transformers.AutoModelForCausalLM, **fields):
    """`change` gets the model before it is saved. The config's padding id may be one that no model is built with."""
    padding = fields.pop("pad_token_id", None)
    sizes = SIZES | OF_FAMILY.get(family, {"intermediate_size": 32, "num_key_value_heads": 2})
    ids = {"vocab_size": len(VOCABULARY), "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **sizes | ids | fields))
    if change:
        with torch.no_grad():
            change(model)
    model.save_pretrained(folder)
    model.config.pad_token_id = padding
    model.config.to_json_file(folder / "config.json")
    tokenizer.save_pretrained(folder)
    return folder


@cache
def _config_of(task):
    return compose([f"task={task}"])


def new_task(task, model, root, card=None, **keys):
    """With its training data, as a run has it before its first step."""
    keys = {name.replace("__", "."): value for name, value in keys.items()}
    made = build_task(_config_of(task).replace({"model.name": str(model), "data.root": str(root), **keys}))
    made.card.update(card or {})
    samples = made.read("train")
    assemble_new(made, torch.device("cpu"))
    return made.eval(), samples
