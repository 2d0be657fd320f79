"""The families of checkpoints that jaxprobe reads. Each is one file or folder, named after its model.

deepseek_vl, gemma, internvl/, llava/, molmo, pixtral, qwen_vl/, smolvlm, text
    A family: how its config is read, where its tensors are stored, its vision tower, and how it lays out a picture.
common/
    The parts that families are built from.
family, registry
    The `Family` interface, and the tuple of all families.
catalogue, full_size
    The page of supported checkpoints, and their sizes for planning without the hub.

To add a family, subclass `Family` in a new file here, add it to `registry.FAMILIES`, and subclass `FamilyChecks` in
tests/families. Nothing here imports PyTorch: if transformers' auto classes cannot run the family, its PyTorch side
goes in `jaxprobe.parity.references`.
"""

import logging

# Without PyTorch, transformers announces that "models won't be available", which is untrue of ours.
logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in str(record.msg))
