"""Text-only Llama, Mistral, Qwen2 and Qwen3 checkpoints."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from PIL import Image

from jaxprobe.core.config import DecoderConfig
from jaxprobe.families.backbones import BACKBONES, decoder_config, decoder_table
from jaxprobe.families.family import REAL_WEIGHTS, Family, Published
from jaxprobe.families.tensors import Table
from jaxprobe.prompts.layout import Preprocessing


class TextOnly(Family):
    name = "text-only (Llama, Mistral, Qwen2, Qwen3)"
    published = (Published("HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM", "SmolLM2-135M", 30, 9, REAL_WEIGHTS),)
    torch_layers = "model.layers"

    @classmethod
    def matches(cls, settings: Mapping[str, Any]) -> bool:
        return settings.get("model_type") in BACKBONES

    @cached_property
    def decoder(self) -> DecoderConfig:
        tied = self.is_tied(self.settings.get("tie_word_embeddings", False))
        return decoder_config(self.settings["model_type"], self.settings, tied)

    def table(self) -> Table:
        return decoder_table(self.decoder, "model.", self.head)

    def reference_inputs(
        self, question: str, pictures: Sequence[Image.Image], options: Preprocessing
    ) -> dict[str, Any]:
        template = options.template or self.template()
        if template is None:
            return dict(self.tokenizer(question, return_tensors="pt", return_token_type_ids=False))
        system = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
        messages = [*system, {"role": "user", "content": question}]
        return dict(
            self.tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
            )
        )
