"""cuDNN's attention is off where shapes may vary. Its switch exists in every build of torch."""

import pytest
import torch
from gpu_probes import probe, seen
from launching import forked, train
from torch.nn.attention import SDPBackend, sdpa_kernel

import samestep
from samestep.tasks.text_classification import TextClassification

FASTEST = ["trainer.deterministic=false", "trainer.max_steps=1"]


class Telling(TextClassification):
    def build_model(self, pretrained):
        model = super().build_model(pretrained)
        model.register_forward_pre_hook(lambda *_: print(f"cuDNN: {torch.backends.cuda.cudnn_sdp_enabled()}"))
        return model


class Choosing(Telling):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        torch.backends.cuda.enable_cudnn_sdp(True)


def states(output):
    return {line.split()[1] for line in output.splitlines() if line.startswith("cuDNN: ")}


def test_it_is_off_for_texts_in_every_command_and_the_caller_of_load_gets_it_back(text, tables, tmp_path, capsys):
    run = train(tmp_path / "run", *text, *FASTEST, "task._target_=test_attention.Telling").ok()
    last = f"ckpt_path={run.path}/checkpoints/last.ckpt"
    scored = forked("eval", last, path=tmp_path / "eval").ok()
    predicted = forked("predict", last, f"input={tables}/val.csv", f"output={tmp_path}/rows.csv").ok()
    assert states(run.output) == states(scored.output) == states(predicted.output) == {"False"}

    model = samestep.load(run.path, trust=True)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        model.predict(["w1 w2"])
    assert states(capsys.readouterr().out) == {"True"}
    torch.backends.cuda.enable_cudnn_sdp(True)
    model.predict(["w1 w2"])
    assert states(capsys.readouterr().out) == {"False"} and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_task_may_turn_it_on(text, tmp_path):
    run = train(tmp_path, *text, *FASTEST, "task._target_=test_attention.Choosing").ok()
    assert states(run.output) == {"True"}


@pytest.mark.parametrize("name", ["image", "module"])
def test_only_images_keep_it(name, image, tmp_path):
    job = image if name == "image" else ["task=lightning", "model._target_=ordinary_modules.Autoencoder"]
    run = train(tmp_path, *job, *FASTEST, probe("Attention")).ok()
    assert seen(run, "Attention") == (name == "image")
