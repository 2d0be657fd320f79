"""A SentencePiece tokenizer of Llama's kind, trained on the spot."""

import io
import json

import sentencepiece

from tests.support.tokenizers import CORPUS

# With these, ">" and "s" merge as they do in Llama's vocabulary, and the chat markup has pieces of its own.
MARKUP = ["USER: <a> is <b>. ASSISTANT: Left", "[INST] Where is the cat? [/INST] Right", "A chat between two cats."]


def sentencepiece_model(size=400, **training):
    """The bytes of a tokenizer.model: BPE with byte fallback, where <unk>, <s> and </s> are 0, 1 and 2."""
    model = io.BytesIO()
    settings = {
        "model_type": "bpe",
        "vocab_size": size,
        "byte_fallback": True,
        "split_digits": True,
        "character_coverage": 1.0,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "num_threads": 1,
        "minloglevel": 2,
    }
    sentences = iter([*CORPUS, *MARKUP] * 3)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **settings | training)
    return model.getvalue()


def write_sentencepiece(folder, added=(), size=400, **settings):
    """tokenizer.model and tokenizer_config.json, as in Vicuna's repository. Returns the number of tokens.

    The special tokens in `added` take the ids from `size` on; `settings` go into tokenizer_config.json.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(size))
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False, "legacy": False}
    for name, content in (("unk_token", "<unk>"), ("bos_token", "<s>"), ("eos_token", "</s>")):
        config[name] = {"__type": "AddedToken", "content": content, **flags}
    if added:
        tokens = [*enumerate(("<unk>", "<s>", "</s>")), *enumerate(added, size)]
        config["added_tokens_decoder"] = {index: {"content": text, "special": True, **flags} for index, text in tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return size + len(added)
