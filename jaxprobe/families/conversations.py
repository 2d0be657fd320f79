"""Conversation formats that live in their authors' code instead of in the checkpoints.

Each reads a message's content as one string or as a list of parts.
"""

VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

_CONTENT = (
    "{% macro content(message) %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>\\n' }}{% endfor %}"
    "{% endif %}{% endmacro %}"
)

VICUNA = _CONTENT + (
    "{% for message in messages %}{% if message.role != 'system' %}{{ message.role | upper }}: {% endif %}"
    "{{ content(message) }}{{ '</s>' if message.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)

# As LLaVA-1.6 talks to Mistral: a system prompt goes inside the first instruction.
INSTRUCTIONS = _CONTENT + (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ '[INST] <<SYS>>\\n' + content(message) + '\\n<</SYS>>\\n\\n' }}"
    "{% elif message.role == 'assistant' %}{{ ' ' + content(message) + ' </s>' }}"
    "{% else %}{% if loop.first or loop.previtem.role != 'system' %}{{ '[INST] ' }}{% endif %}"
    "{{ content(message) + ' [/INST]' }}{% endif %}{% endfor %}"
)
