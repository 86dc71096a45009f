"""What the forked ranks of this repository's tests need beyond those of any project's."""

import importlib

from samestep.processes import importing

MODULES = """
hydra_mode samestep.testing.preloaded samestep.commands.train samestep.commands.predict samestep.commands.export peft
transformers.models.llama.modeling_llama torch.utils.tensorboard pyarrow.parquet
"""

with importing():
    for name in MODULES.split():
        importlib.import_module(name)
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("bert")
    importlib.import_module("warm_up").warm_up()
