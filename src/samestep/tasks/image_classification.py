"""Image classification and regression with a torchvision or timm model."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from samestep.checkpoint.first_weights import card_of
from samestep.data.image_sources import Sharded, find_images, is_table, list_inputs
from samestep.data.images.decoding import Decoder
from samestep.data.images.depth import as_key
from samestep.data.images.digits import Digits, digit_labels
from samestep.data.images.listing import unused_notes
from samestep.data.images.samples import ImageFiles, Images
from samestep.data.images.survey import check_range, find_range
from samestep.data.images.transforms import OwnTransform, Preprocessing, own_transform, prepare, stack
from samestep.data.samples import Samples, origin
from samestep.data.shards.index import read_index
from samestep.data.shards.samples import ImageShards
from samestep.engine.head_names import HeadNames
from samestep.engine.step import Outcome
from samestep.engine.task import Outputs
from samestep.errors import UserError
from samestep.models import images
from samestep.models.image_export import FORMAT, export_model, exported_with
from samestep.tasks.classification import PROBLEMS, Classification


class ImageClassification(Classification):
    """`task=image_classification`: classification, multi-label or regression of images.

    The model is from torchvision or timm, or is your own. This class also has the members of `Classification`.
    """

    problems = tuple(PROBLEMS)

    def continue_from(self, card: dict[str, Any]) -> None:
        super().continue_from(card)
        self.card["pixel_range"] = self.config.data.pixel_range or card.get("pixel_range")
        if card.get("lossy_pixels"):
            self.card["lossy_pixels"] = True

    @property
    def preprocessing(self) -> Preprocessing:
        """The size, crop and normalisation that the model expects. Checkpoints store them."""
        if "preprocessing" not in self.card:
            found = images.preprocessing(self.config.model, self.config.data.image_size)
            self.card["preprocessing"] = {name: value for name, value in found._asdict().items() if value is not None}
        kept = self.card.get("pixel_range")
        if "pixel_range" not in self.card:  # The training split has not settled it yet.
            kept = self._inherited_range
        return Preprocessing(**self.card["preprocessing"], pixel_range=self.config.data.pixel_range or kept)

    @cached_property
    def _inherited_range(self) -> list[float] | None:
        """That of the first weights, if they are from one of our checkpoints or exports."""
        source = self.config.init_from or self.config.model.weights
        if not source:
            return None
        path = Path(str(source)).expanduser()
        with contextlib.suppress(UserError):  # What is wrong with the file is said when it is loaded.
            return card_of(str(path), self.config.trust_checkpoint).get("pixel_range")
        if not path.name:
            return None
        return exported_with(path).get("preprocessing", {}).get("pixel_range")

    def _decoder(self) -> Decoder:
        return Decoder(self.preprocessing.pixel_range, self.config.data.bands, self.card.get("lossy_pixels", False))

    def inspect_split(self, split: str, samples: Any) -> None:
        """The first split, which is the training split, settles the range of pixels of more than 8 bits."""
        whole, name = origin(samples), f"the {split} split"
        if "pixel_range" in self.card:
            self._checked(samples, name)
            return
        found = self.preprocessing.pixel_range
        if isinstance(whole, Images):
            found = find_range(whole, name, self.config.data.pixel_range, self._inherited_range)
            whole.decoder = Decoder(found, self.config.data.bands)
        self.card["pixel_range"] = found and [*found]

    def _checked(self, samples: Any, name: str) -> Any:
        """With the model's range, which must suit them unless the user gave it."""
        whole = origin(samples)
        if isinstance(whole, Images):
            whole.decoder = self._decoder()
            if not (whole.decoder.is_lossy or self.config.data.pixel_range):
                check_range(whole, name, self.preprocessing.pixel_range)
        return samples

    @cached_property
    def _eval_transform(self) -> OwnTransform | None:
        return own_transform(self.config.data, "eval_transform")

    def published_head(self) -> HeadNames | None:
        return HeadNames.of(images.published_labels(self.config.model))

    def describe_data(self, splits: dict[str, Samples]) -> Iterator[str]:
        yield from super().describe_data(splits)
        wholes = [origin(samples) for samples in splits.values()]
        for note in unused_notes([whole.files for whole in wholes if isinstance(whole, ImageFiles)]):
            yield f"note     {note}"
        if ends := self.preprocessing.pixel_range:
            yield f"pixels   images of more than 8 bits go from black to white as {as_key(ends)}"
        data = self.config.data
        if bool(data.train_transform) != bool(data.eval_transform):
            unset, use = ("eval", "evaluation") if data.train_transform else ("train", "training")
            yield f"note     data.{unset}_transform is unset, so {use} has our crop and normalisation. Yours must match"
        if data._target_:
            yield "warning: nothing reads data._target_, which is for task=lightning."

    def read(self, split: str) -> Samples | None:
        """Return the images of `split` under `data.root`, or the built-in digits if that is not set."""
        data, how = self.data_settings, self.preprocessing
        if data.root is None and data._target_:
            raise UserError("data._target_ is for task=lightning. Choose that task, or give your images as data.root.")
        if data.root is None:
            classes = self.named_classes(digit_labels(data), "the built-in data")
            return Digits(how, data, classes) if split == "train" else None
        found = find_images(data.root, split, data)
        if found is None:
            return None
        classes = self.named_classes(found.class_names(), found.source, found.label_names)
        if isinstance(found, Sharded):
            return ImageShards(*found, classes.tolist(), how, data)
        return ImageFiles(found, classes, how, data)

    def read_inputs(self, path: str) -> Samples:
        data = self.config.data
        by_row = is_table(path)
        index = None if by_row else read_index(path)
        if index:
            shards = ImageShards(path, index, [0] * len(index["counts"]), self.preprocessing, data)
            return self._checked(shards, path)
        return self._checked(ImageFiles(list_inputs(path, data), None, self.preprocessing, data, by_row), path)

    def batch_of(self, items: Sequence[Any]) -> Any:
        opened = map(self._decoder().given, items)
        own = self._eval_transform
        return stack([own(image) if own else prepare(image, self.preprocessing, "none") for image in opened]), None

    def build_model(self, pretrained: bool) -> nn.Module:
        """Return the model that the `model` keys describe, with one output for each label."""
        model = images.build(self.config.model, len(self.card["labels"]), self.preprocessing.size, pretrained)
        if self.config.model.freeze_backbone:
            images.freeze_backbone(model)
        return model if self.config.model._target_ else images.speed_up(model)  # Your own may need its memory layout.

    @contextlib.contextmanager
    def assembling(self) -> Iterator[None]:
        how = self.preprocessing
        self.mean, self.std = (
            nn.Buffer(255 * torch.tensor(values).repeat(how.size), persistent=False) for values in (how.mean, how.std)
        )
        kinds = [(v2.MixUp, self.config.task.mixup), (v2.CutMix, self.config.task.cutmix)]
        self.mixers = [kind(alpha=alpha, num_classes=len(self.card["labels"])) for kind, alpha in kinds if alpha]
        with images.pinned_in(self.card):
            yield

    def mixed(self, batch: Any) -> Any:
        """Return the batch of (pixels, targets) after `task.mixup` or `task.cutmix`.

        Each target is then a share of every class. In evaluation, or without those keys, the batch is unchanged.
        """
        if not (self.training and self.mixers):
            return batch
        mixer = self.mixers[torch.randint(len(self.mixers), ())]
        targets, dtype = self.problem.for_mixing(batch[1], self.mean.dtype)
        if _is_input(batch[0]):
            inputs, shares = mixer(batch[0], targets)
            return inputs, shares.to(dtype)
        pixels, shares = mixer(batch[0].permute(0, 3, 1, 2).to(self.mean.dtype), targets)
        return pixels.permute(0, 2, 3, 1), shares.to(dtype)

    def measure(self, batch: Any) -> Outcome:
        return super().measure(self.mixed(batch))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Normalise the pixels, run the model, and return logits of batch x labels. Call it as `self(pixels)`."""
        logits = self.model(self._normalised(pixels))
        if self.config.model._target_ and getattr(logits, "shape", None) != (len(pixels), len(self.card["labels"])):
            found = f"shape {list(logits.shape)}" if torch.is_tensor(logits) else f"a {type(logits).__name__}"
            raise UserError(f"{self.config.model._target_} returned {found}. Return logits of batch x num_classes.")
        return logits

    def _normalised(self, pixels: torch.Tensor) -> torch.Tensor:
        """From bytes of batch x height x width x 3 to floats of batch x 3 x height x width, in channels-last memory.

        The mean and the deviation are repeated to the length of a row of pixels, because the CPU's vector
        instructions need long runs of numbers, and broadcasting three values would give them runs of three.
        """
        if _is_input(pixels):
            return pixels.to(self.mean.dtype)
        width = pixels.shape[2]  # A transform may have chosen another.
        mean, std = (row if len(row) == 3 * width else row[:3].repeat(width) for row in (self.mean, self.std))
        rows = pixels.flatten(2).to(mean.dtype, copy=True).sub_(mean).div_(std)
        inputs = rows.view(pixels.shape).permute(0, 3, 1, 2)
        return inputs.contiguous() if self.config.model._target_ else inputs

    def export(self, folder: Path) -> Outputs:
        how = self.preprocessing
        pixels = self._export_probe()
        about = self._about_export(is_normalised=_is_input(pixels))
        blank = self.build_model(pretrained=False).to(memory_format=torch.contiguous_format)
        named = partial(images.build_named, is_target=bool(self.config.model._target_))

        def write() -> Outputs:
            expected = self(pixels)
            inputs = self._normalised(pixels)
            found = export_model(self.model, blank, inputs, how, about, folder, named, self.config.data.bands)
            return Outputs(expected, found)

        return self.problem.export(self.model, lambda: self(pixels), write)

    def _export_probe(self) -> torch.Tensor:
        """A batch of noise, on which the exported files are compared with the model."""
        size, generator = self.preprocessing.size, torch.Generator().manual_seed(0)
        if not self._eval_transform:
            return torch.randint(256, (3, size, size, 3), generator=generator)
        noise = torch.randint(256, (3, 2 * size, 2 * size, 3), generator=generator)
        return self.batch_of([Image.fromarray(image.byte().numpy()) for image in noise])[0]

    def _about_export(self, is_normalised: bool) -> dict[str, Any]:
        """For its config.json. Beside a transform of the user's, `preprocessing` is what remains to be done."""
        how, model = self.preprocessing, self.config.model
        options = images.arguments(model, how.size)
        about = {"format": FORMAT, "model": model.name, "options": options, "labels": self.card["labels"]}
        if model._target_:
            about |= {"model": model._target_, "custom": True}
        if self._eval_transform:
            about["transform"] = self.config.data.eval_transform.plain()
            about["preprocessing"] = {} if is_normalised else {"mean": how.mean, "std": how.std}
        return about | self.problem.about()


def _is_input(pixels: torch.Tensor) -> bool:
    """Whether a transform has made the model's input itself. Our own batches end in their three colours."""
    return pixels.is_floating_point() and pixels.shape[-1] != 3
