"""Exporting a model that needs nothing of ours. It is kept only if it gives the checkpoint's outputs."""

import logging
import warnings
from pathlib import Path

import torch

from samestep import atomic, output_rule
from samestep.config.schema import Config
from samestep.engine.protocols import Exports, ExportsAdapter, require
from samestep.errors import UserError
from samestep.tools.restoring import Predictor

TOLERANCE = 1e-3  # of the largest finite output


def export(config: Config) -> None:
    if not config.output:
        raise UserError("export needs output=<a new folder>.")
    folder = Path(config.output)
    output_rule.check_folder(folder)
    if logging.lastResort:  # Of what is said while the checkpoint is opened, only our warnings are shown.
        logging.lastResort.addFilter(logging.Filter("samestep"))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), atomic.replacing(folder) as staged:
        staged.mkdir()
        task = Predictor(config).task
        logging.disable(logging.WARNING)  # The exporters' remarks about operators that the model does not use.
        try:
            if config.export.merge:
                expected, found = require(task, Exports).export(staged)
            else:
                expected, found = require(task, ExportsAdapter).export_adapter(staged)
        finally:
            logging.disable(logging.NOTSET)
        for name, values in found.items():
            error = torch.where(values == expected, 0, values - expected).abs().max().item()  # A mask holds -inf.
            if not error <= TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item():
                raise UserError(f"{name} differs from {config.ckpt_path} by {error:.2g}, so nothing is written.")
            print(f"checked  {name}: its outputs are within {error:.1e} of the checkpoint's")
        for path in staged.rglob("*.safetensors"):  # safetensors writes a file that only its owner can read.
            path.chmod(staged.stat().st_mode & 0o666)
        output_rule.check_folder(folder)  # It may have been filled meanwhile.
    print(f"exported {config.ckpt_path} to {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
