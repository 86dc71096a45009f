"""An image model as safetensors and ONNX, with what a program needs to feed it."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep import redact
from samestep.data.images.transforms import Preprocessing
from samestep.errors import UserError, require

FORMAT, CUSTOM_FORMAT = 1, 2  # of config.json. In the second, `model` is null


def export_model(
    model: nn.Module,
    blank: nn.Module,
    inputs: torch.Tensor,
    how: Preprocessing,
    about: dict[str, Any],
    folder: Path,
    build_named: Callable[[dict[str, Any]], nn.Module],
    bands: list[int] | None = None,
) -> dict[str, torch.Tensor]:
    """Returns each file's logits for the normalised `inputs`. `blank` is a new model of the task's.

    `build_named` builds the model that `about` names. If that is not the task's, config.json names none.
    """
    safetensors, runtime, _ = (require(name, "onnx") for name in ("safetensors.torch", "onnxruntime", "onnxscript"))
    steps = about.get("preprocessing", how._asdict()) | {"pixel_range": how.pixel_range, "bands": bands}
    about = about | {"preprocessing": {name: value for name, value in steps.items() if value is not None}}
    weights = {name: tensor.contiguous().clone() for name, tensor in model.float().state_dict().items()}
    safetensors.save_file(weights, folder / "model.safetensors")
    blank.eval().load_state_dict(safetensors.load_file(folder / "model.safetensors"))
    inputs = inputs.float().contiguous()
    checked, loaded = "model.safetensors", blank(inputs)
    if not _builds_the_same(build_named, about, blank, inputs):
        about |= {"format": CUSTOM_FORMAT, "model": None, "custom": True, "based_on": about["model"]}
        checked += ", in the task's own model (config.json marks it as custom, and model.onnx needs no code)"
    (folder / "config.json").write_text(json.dumps(_without_secrets(about), indent=2) + "\n")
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
    return {checked: loaded, "model.onnx": torch.from_numpy(logits)}


def _without_secrets(about: dict[str, Any]) -> dict[str, Any]:
    return about | {name: redact.stored(about[name]) for name in ("options", "transform") if name in about}


def _builds_the_same(
    build_named: Callable[[dict[str, Any]], nn.Module], about: dict[str, Any], model: nn.Module, inputs: torch.Tensor
) -> bool:
    """The same layers run the same kernels, so far less is tolerated than between ONNX and torch."""
    try:
        named = build_named(about).eval()
        named.load_state_dict(model.state_dict())
        torch.testing.assert_close(named(inputs), model(inputs), rtol=1e-5, atol=1e-6)
    except Exception:  # A reader would fail too, in whatever way.
        return False
    return True


def exported_with(weights: Path) -> dict[str, Any]:
    """The config.json of the export to which a file of weights belongs, if it does."""
    with contextlib.suppress(OSError, ValueError):
        about = json.loads(weights.with_name("config.json").read_text())
        if "preprocessing" in about:
            return about
    return {}
