"""Building and exporting a sentence encoder, with the pooling, layers and prompts that its base was published with."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch

from samestep.engine.task import Outputs
from samestep.errors import UserError
from samestep.models import hub, unpadded
from samestep.models.padding import AUTO_LENGTH
from samestep.models.sentence_files import SentenceFiles
from samestep.models.sentence_layers import SentenceEncoder
from samestep.models.settings import TextModelSettings
from samestep.models.text import TextModel

WITH_OWN_ENCODER = ("t5", "mt5", "umt5")  # encoder-decoders whose first half transformers can build alone


class SentenceModel(TextModel):
    """One that gives a vector for each text.

    Attributes:
        modules: What the files of sentence-transformers say. A model without them gets the mean of its tokens, or the
            last token if it is a language model.
    """

    peft_task = "FEATURE_EXTRACTION"

    def __init__(self, settings: TextModelSettings, card: dict[str, Any], trust: bool = False) -> None:
        super().__init__(settings, card, trust)
        if self.config.is_encoder_decoder and self.config.model_type not in WITH_OWN_ENCODER:
            raise UserError(f"model.name={self.name} is an encoder-decoder. Choose an encoder, a decoder or a T5.")
        if "modules" not in card:
            found = SentenceFiles.read(self.name, self.files.find) or SentenceFiles([self._usual_pooling()])
            card["modules"] = found._asdict()
        self.modules = SentenceFiles(**card["modules"])
        if self.modules.max_seq_length:
            self.tokenizer.model_max_length = max(self.tokenizer.model_max_length, self.modules.max_seq_length)
        if self.modules.do_lower_case:
            self._lower_case()

    def limit(self, max_length: int | str | None) -> int | None:
        if max_length == "auto" and self.modules.max_seq_length:
            max_length = min(self.modules.max_seq_length, AUTO_LENGTH)
        return super().limit(max_length)

    def unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens the pooling skips: the prompt's and any before them, or none."""
        if self.modules.include_prompt or not prompt:
            return 0
        tokens = self.tokenizer(prompt)["input_ids"]
        return len(tokens) - bool(tokens and tokens[-1] in self.tokenizer.all_special_ids)

    def build_encoder(self, pretrained: bool) -> SentenceEncoder:
        """Return the network in training mode. Under LoRA, the layers after the pooling are trained whole."""
        auto_class = "AutoModelForTextEncoding" if self.config.model_type in WITH_OWN_ENCODER else "AutoModel"
        fields = {"use_cache": False} if getattr(self.config, "use_cache", False) else {}
        transformer = self.build(auto_class, pretrained, fields)
        if isinstance(pooler := getattr(transformer, "pooler", None), torch.nn.Module):
            pooler.requires_grad_(False)  # BERT's own, whose output nothing reads
        unpadded.prepare(transformer)
        return SentenceEncoder(transformer, self.modules.build_head(self.files.find if pretrained else None))

    def export_encoder(
        self, model: SentenceEncoder, folder: Path, write: Callable[[Any, Path], Outputs], modules: SentenceFiles
    ) -> Outputs:
        """`write` is `export` or `export_adapter`. The copy's head too is read from the folder alone."""
        expected, found = write(model.transformer, folder)
        modules.write(folder, model.head, expected.shape[-1])
        find = partial(hub.find, str(folder), revision=None)
        written = SentenceFiles.read(str(folder), find)
        assert written
        copy, mask = written.build_head(find).eval(), torch.ones(expected.shape[:2], dtype=torch.bool)
        return Outputs(model.head(expected, mask), {name: copy(states, mask) for name, states in found.items()})

    def _usual_pooling(self) -> str:
        is_language_model = any(name.endswith("ForCausalLM") for name in self.config.architectures or ())
        return "lasttoken" if is_language_model and getattr(self.config, "is_causal", True) else "mean"

    def _lower_case(self) -> None:
        """Within the tokenizer, so that its special tokens are still found in a text."""
        if not self.tokenizer.is_fast:
            raise UserError(f"model.name={self.name} has do_lower_case, which needs a tokenizer.json. Save one there.")
        backend = self.tokenizer.backend_tokenizer
        steps = [tokenizers.normalizers.Lowercase(), backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])

    def _settle_tokens(self, settings: TextModelSettings) -> None:
        self.padding.choose_token()
        self.padding.set_side("right")

    def _config_for_adapter(self, model: Any, folder: Path) -> Any:
        """Beside a config.json, transformers would look for the base's weights in the export."""
        return self.files.published_config()

    def _compared(self, outputs: Any) -> torch.Tensor:
        return outputs.last_hidden_state
