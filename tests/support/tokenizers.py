"""Small tokenizers, trained on the spot."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

CORPUS = [
    "Is the cat on the left or the right? Answer with one word.",
    "Is the dog on the left or the right of the cup holder? Left Right Yes No",
    "User: Describe the picture. Assistant: Left, Right, above, below.",
    "Where is the red circle? The blue square is to the right of the cup.",
    "Name three rivers and the seas that they reach. system user assistant",
    "Left",
    "Right",
]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_level_tokenizer(special=("<|im_start|>", "<|im_end|>"), size=400, **settings):
    """`settings` go to transformers: bos_token, eos_token, chat_template and so on."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        CORPUS * 3, trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings)
