"""What every forked rank would otherwise do for itself."""

import gc
import importlib
from functools import cache
from importlib import metadata

from hydra.core.plugins import Plugins

from samestep.libraries import import_lightning

MODULES = """
samestep.run.train samestep.run.rank samestep.commands.train samestep.commands.eval samestep.commands.predict
samestep.commands.export samestep.tools.eval samestep.testing samestep.tasks.image_classification
samestep.tasks.lightning samestep.tasks.token_classification
samestep.tasks.text_classification samestep.tasks.causal_lm torch._dynamo sklearn.datasets timm peft
transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto
transformers.models.bert.modeling_bert transformers.models.gpt2.modeling_gpt2 transformers.models.bert.tokenization_bert
transformers.models.llama.modeling_llama torch.utils.tensorboard torch.utils.serialization pyarrow.parquet
"""

gc.disable()
metadata.entry_points = cache(metadata.entry_points)  # Each Trainer would read every installed package's, twice.
for group in ("lightning.pytorch.callbacks_factory", "lightning.fabric.callbacks_factory"):
    metadata.entry_points(group=group)
import_lightning()
for name in MODULES.split():
    importlib.import_module(name)
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
Plugins.instance()
importlib.import_module("samestep.run.directory").versions()
gc.freeze()
gc.enable()
