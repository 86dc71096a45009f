"""An image model as safetensors and ONNX, with what a program needs to feed it."""

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.data.images.transforms import Preprocessing
from samestep.errors import UserError, require


def export_model(
    model: nn.Module, blank: nn.Module, inputs: torch.Tensor, how: Preprocessing, about: dict[str, Any], folder: Path
) -> dict[str, torch.Tensor]:
    """Returns each file's logits for the normalised `inputs`. `blank` is a new model of the same kind."""
    safetensors, runtime, _ = (require(name, "onnx") for name in ("safetensors.torch", "onnxruntime", "onnxscript"))
    about = about | {"preprocessing": about.get("preprocessing", how._asdict())}
    (folder / "config.json").write_text(json.dumps(about, indent=2) + "\n")
    weights = {name: tensor.contiguous().clone() for name, tensor in model.float().state_dict().items()}
    safetensors.save_file(weights, folder / "model.safetensors")
    blank.eval().load_state_dict(safetensors.load_file(folder / "model.safetensors"))
    inputs = inputs.float().contiguous()
    try:
        torch.onnx.export(
            blank,
            (inputs[:2],),  # Another batch size is compared.
            folder / "model.onnx",
            input_names=["pixels"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            external_data=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"ONNX cannot hold this model: {str(error.__cause__ or error).splitlines()[0]}") from error
    session = runtime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"pixels": inputs.numpy()})
    return {"model.safetensors": blank(inputs), "model.onnx": torch.from_numpy(logits)}


def exported_problem(weights: Path) -> str | None:
    """That of the export to which a file of weights belongs, if it does."""
    with contextlib.suppress(OSError, ValueError):
        about = json.loads(weights.with_name("config.json").read_text())
        if "preprocessing" in about:
            return about.get("problem", "multiclass")
    return None
