"""The original model, in the one form that the rest of Paring takes."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import nn

from paring.data.rows import UNNAMED, Rows
from paring.errors import InputError
from paring.ir.capture.calling import parameter_names
from paring.ir.cascade import Cascade
from paring.ir.network import Network, for_the_user
from paring.serve.encoders import prompt_encoder
from paring.serve.encoding import POOLING_MASK, ArrayEncoder, ArrayInput, Encoder, TextEncoder, TextInputs
from paring.serve.images import ImageEncoder
from paring.serve.manifest import Origin
from paring.serve.prompts import PromptEncoder, PromptInputs
from paring.serve.tables import TableEncoder
from paring.sources.decoder import Decoder, EncoderDecoder
from paring.sources.experts import EVERY_EXPERT_RUNS, experts_in
from paring.sources.generating import read_rules, start_id, unapplied_note
from paring.sources.preprocessor import read_preprocessor
from paring.sources.rotary import rope_switch
from paring.sources.sentence import Embedder
from paring.sources.sentence_files import SentenceSettings
from paring.sources.tokenizing import save_tokenizer, saved_prompt, with_harmless_padding
from paring.tasks import Sequences, task_named

_DEFAULT_MAX_LENGTH = 512
_DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class Source:
    module: nn.Module  # Paring's own copy, in float32 and eval mode, on the CPU
    origin: Origin
    task: str | None = None
    classes: tuple[str, ...] = ()
    tokenizer: Any = None  # these are transformers' objects
    config: Any = None
    image_processor: Any = None
    inputs: TextInputs | PromptInputs | None = None  # of an output folder
    table: TableEncoder | None = None  # of a table model
    sentence: SentenceSettings = field(default_factory=SentenceSettings)
    activation: str | None = None  # the one that it names for `CrossEncoder`
    # The source's own answers come from these. A model that Paring has made has neither.
    reference: nn.Module | None = None  # the model as its library has it, sharing its weights with `module`
    sentence_folder: Path | None = None  # for sentence-transformers to open
    cascade: Cascade | None = None  # that Paring has made; the module is then its last stage

    @property
    def callable(self) -> nn.Module:
        """The module, with its outputs laid out as the original's."""
        return for_the_user(self.module) if isinstance(self.module, Network) else self.module

    @property
    def generates(self) -> bool:
        return bool(self.task and task_named(self.task).generates)

    @property
    def notes(self) -> list[str]:
        """For the report: what the model's files ask for, and Paring doesn't do."""
        notes = [EVERY_EXPERT_RUNS] if self.origin.kind != "module" and experts_in(self.module) else []
        if isinstance(self.module, Decoder | EncoderDecoder):
            notes += filter(None, [unapplied_note(self.module.model.generation_config)])
        return notes

    @property
    def default_length(self) -> int:
        """The tokens at which a text is cut, without `--max-length`."""
        return min(filter(None, (self.sentence.max_length, self.positions(None))), default=_DEFAULT_MAX_LENGTH)

    def encoder(self, rows: Rows, max_length: int | None) -> Encoder:
        """How these rows become the module's inputs."""
        if self.table:
            return self.table
        if self.generates:
            return self._prompt_encoder(max_length)
        if rows.is_images:
            return ImageEncoder(read_preprocessor(self.image_processor))
        if self.image_processor is not None:
            with suppress(InputError):  # pixels that the processor could have made leave a folder that takes images
                encoder = ImageEncoder(read_preprocessor(self.image_processor))
                encoder(rows)
                return encoder
        return self._text_encoder(rows, max_length) if rows.is_text else self._array_encoder(rows)

    def save_companions(self, folder: Path, encoder: Encoder) -> None:
        """Write the tokenizer and the configuration as transformers does."""
        if self.config is not None:
            self.config.save_pretrained(folder)
        if isinstance(encoder, TextEncoder | PromptEncoder):
            save_tokenizer(self.tokenizer, folder, encoder.inputs if isinstance(encoder, TextEncoder) else None)
        if self.image_processor is not None:
            self.image_processor.save_pretrained(folder)

    def parameters(self, required: bool = False) -> list[str]:
        if isinstance(self.module, Network):
            return self.module.input_names
        model = self.module.encoder if isinstance(self.module, Embedder) else self.module
        return parameter_names(model, required)

    def _backend(self) -> Tokenizer:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                f"The data is text, and {self.origin.name} has no fast tokenizer. Pass one as `tokenizer=`."
            )
        return Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())

    def _prompt_encoder(self, max_length: int | None) -> PromptEncoder:
        backend, context = self._backend(), self.positions(max_length) or _DEFAULT_CONTEXT
        # A language model is judged on passages. An encoder-decoder model's text is cut at this length.
        length = max_length or (context if self.task == Sequences.name else min(context, _DEFAULT_MAX_LENGTH))
        if isinstance(self.inputs, PromptInputs):
            return prompt_encoder(backend, replace(self.inputs, max_length=length))
        assert isinstance(self.module, Decoder | EncoderDecoder)
        settings = self.module.model.generation_config
        rules = read_rules(settings)
        inputs = PromptInputs(
            length,
            context,
            self.module.caches(),
            stop_ids=sorted({self.tokenizer.eos_token_id, *rules.eos_token_id} - {None}),
            start_id=start_id(settings) if isinstance(self.module, EncoderDecoder) else None,
            rules=rules,
            rope_switch=rope_switch(self.module),
            cut_left=self.tokenizer.truncation_side == "left",
            split_special_tokens=self.tokenizer.split_special_tokens,
        )
        return prompt_encoder(backend, inputs)

    def _text_encoder(self, rows: Rows, max_length: int | None) -> TextEncoder:
        backend = self._backend()
        self.positions(max_length)
        pairs, places = len(rows.inputs) == 2, task_named(self.task).reads_offsets if self.task else False
        if isinstance(self.inputs, TextInputs):
            length = max_length or self.inputs.max_length
            return TextEncoder(backend, replace(self.inputs, max_length=length, pairs=pairs, places=places))
        # Any token will do, since padding is only used where it changes no answer.
        pad_ids = (self.tokenizer.pad_token_id, getattr(self.config, "pad_token_id", None), 0)
        inputs = TextInputs(
            self._text_input_names(),
            max_length or self.default_length,
            next(number for number in pad_ids if number is not None),
            pad_left=self.tokenizer.padding_side == "left",
            pairs=pairs,
            places=places,
            cut_left=self.tokenizer.truncation_side == "left",
            split_special_tokens=self.tokenizer.split_special_tokens,
            prompts={name: saved_prompt(self.tokenizer, text) for name, text in self.sentence.prompts.items()},
            prompt=self.sentence.default_prompt,
        )
        backend.no_truncation()
        if not isinstance(self.module, Network):
            inputs = with_harmless_padding(self.module, backend, inputs)
        return TextEncoder(backend, inputs)

    def _text_input_names(self) -> list[str]:
        names = [name for name in self.parameters() if name in self.tokenizer.model_input_names]
        if not {"input_ids", "attention_mask"} <= set(names):
            raise InputError("For text, the model's forward must take input_ids and attention_mask. Or give it arrays.")
        leaves_prompt_out = any(self.sentence.prompts.values()) and not self.sentence.include_prompt
        return [*names, POOLING_MASK] if leaves_prompt_out else names

    def positions(self, max_length: int | None) -> int | None:
        """The most tokens that the model takes, if it says. A `max_length` past that is refused."""
        limits = [self.tokenizer.model_max_length]
        config = getattr(self.config, "text_config", self.config)
        if positions := getattr(config, "max_position_embeddings", None):
            # Where positions are counted from the padding entry on, those up to it are lost.
            tables = [t for t in self.module.modules() if isinstance(t, nn.Embedding) and t.num_embeddings == positions]
            limits.append(positions - max((t.padding_idx + 1 for t in tables if t.padding_idx is not None), default=0))
        limit = min((limit for limit in limits if 0 < limit < 1e6), default=None)  # XLNet says -1 for no limit
        if max_length and limit and max_length > limit:
            raise InputError(f"--max-length can be at most {limit} for this model; got {max_length}.")
        return limit

    def _array_encoder(self, rows: Rows) -> ArrayEncoder:
        parameters, required = self.parameters(), self.parameters(required=True)
        by_place = all(key.isdigit() or key == UNNAMED for key in rows.inputs)
        if isinstance(self.module, Network) or (by_place and len(rows.inputs) <= len(parameters)):
            names = ArrayEncoder.names_for(parameters)
            given = {names.get(key, key): array for key, array in rows.inputs.items()}
        elif len(required) == 1 and required[0] not in rows.inputs:  # its one argument is a dict or a tuple
            given = {f"{required[0]}.{key}": array for key, array in rows.inputs.items()}
            parameters = list(given)
        else:
            given = rows.inputs
        inputs = {
            name: ArrayInput(str(array.dtype), list(array.shape[1:]), _highest_to_make_up(array))
            for name in parameters
            if (array := given.get(name)) is not None
        }
        if not inputs:
            raise InputError(f"The model's forward takes {parameters}, and the data has {list(given)}.")
        return ArrayEncoder(inputs)


def _highest_to_make_up(array: NDArray[Any]) -> int | None:
    """Of whole numbers, the highest rounded down to 2^n - 1. It is shipped, so it mustn't be a row's own value."""
    if array.dtype.kind == "f":
        return None
    bits = (max(0, int(array.max())) + 1).bit_length() - 1
    return 2**bits - 1
