"""The server that forks the ranks of tests imports this: what each of them would otherwise do for itself."""

import contextlib
import importlib
from functools import cache
from importlib import metadata

from samestep.libraries import import_lightning
from samestep.processes import importing
from samestep.run.directory import versions

MODULES = """
samestep.testing samestep.run.train samestep.run.launch.rank samestep.commands.eval samestep.tools.eval
samestep.tasks.image_classification samestep.tasks.text_classification samestep.tasks.token_classification
samestep.tasks.causal_lm samestep.tasks.embedding samestep.tasks.lightning torch._dynamo torch.utils.serialization
sklearn.datasets
transformers.models.auto.modeling_auto transformers.models.auto.tokenization_auto
transformers.models.bert.modeling_bert transformers.models.bert.tokenization_bert
transformers.models.distilbert.modeling_distilbert transformers.models.gpt2.modeling_gpt2
"""

with importing():
    # Each Trainer would read every installed package's, twice.
    metadata.entry_points = cache(metadata.entry_points)  # type: ignore[assignment]
    for group in ("lightning.pytorch.callbacks_factory", "lightning.fabric.callbacks_factory"):
        metadata.entry_points(group=group)
    import_lightning()
    for name in MODULES.split():
        importlib.import_module(name)
    with contextlib.suppress(ImportError):
        importlib.import_module("timm")
    versions()
