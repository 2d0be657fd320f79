"""PyTorch references composed from transformers' parts, for models that it lacks. Only parity checks import them."""
