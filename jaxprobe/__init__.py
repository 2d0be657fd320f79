"""Look inside vision-language models."""
