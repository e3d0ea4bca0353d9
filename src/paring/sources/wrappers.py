"""Models whose own forward can't serve a padded batch, or gives more than is wanted, as plain modules."""

from typing import Any

import transformers
from torch import Tensor, nn
from torch.nn import functional

from paring.sources.decoder import GENERATORS
from paring.sources.experts import run_every_expert
from paring.sources.sentence import pool
from paring.tasks import HEADS

TEXT_TOWER, IMAGE_TOWER = "text-tower", "image-tower"


class _Wrapper(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class LastTokenClassifier(_Wrapper):
    """It reads each text's last token; or, as BART does, its last end-of-text token."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        model = self.model
        shifted = {"decoder_input_ids": model._shift_right(input_ids)} if hasattr(model, "_shift_right") else {}
        tokens = model.base_model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False, **shifted)[0]
        if not model.config.is_encoder_decoder:
            return model.score(pool("lasttoken", tokens, attention_mask))
        ends = attention_mask * (input_ids == model.config.eos_token_id)
        return model.classification_head(pool("lasttoken", tokens, ends))


class TextTower(_Wrapper):
    """The text's side of a model that embeds texts and images in one space."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        config, inputs = self.model.config.get_text_config(), {"input_ids": input_ids, "attention_mask": attention_mask}
        if config.model_type.startswith("siglip"):  # it was trained on texts padded to its full length, with no mask
            length, padding = config.max_position_embeddings, config.pad_token_id
            padded = functional.pad(input_ids.masked_fill(attention_mask == 0, padding), (0, length), value=padding)
            inputs = {"input_ids": padded[:, :length]}
        outputs = getattr(self.model, "get_text_features", self.model)(**inputs)
        return outputs.get("text_embeds", outputs.get("pooler_output"))


class ImageTower(_Wrapper):
    def forward(self, pixel_values: Tensor) -> Tensor:
        outputs = getattr(self.model, "get_image_features", self.model)(pixel_values=pixel_values)
        return outputs.get("image_embeds", outputs.get("pooler_output"))


def has_two_towers(architecture: str) -> bool:
    model_class = getattr(transformers, architecture, None)
    return architecture.endswith("Model") and all(
        hasattr(model_class, f"get_{side}_features") for side in ("text", "image")
    )


def class_of(kind: str, config: Any) -> Any:
    """It has `from_pretrained`. An encoder or a tower that was saved alone is loaded alone."""
    architecture = (config.architectures or [""])[0]
    is_alone = kind in (TEXT_TOWER, IMAGE_TOWER) or (kind == "embedder" and architecture.endswith("EncoderModel"))
    own = getattr(transformers, architecture, None) if is_alone else None
    is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    return own if is_model else getattr(transformers, HEADS[kind][0].auto_class)


def wrapped(model: Any, kind: str) -> nn.Module:
    run_every_expert(model)
    if kind == "classifier":
        config = model.config
        needs_padding_token = hasattr(model, "score") and getattr(config, "pad_token_id", 0) is None
        picks_by_value = hasattr(model, "classification_head") and config.is_encoder_decoder
        return LastTokenClassifier(model) if needs_padding_token or picks_by_value else model
    wrapper = (GENERATORS | {TEXT_TOWER: TextTower, IMAGE_TOWER: ImageTower}).get(kind)
    return wrapper(model) if wrapper else model
