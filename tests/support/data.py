"""Data files for the small random models."""

import json

import numpy as np

from tests.support.checkpoints import noise_image
from tests.support.hooks import QUESTION


def write_data(folder, count, lengths=1, **columns):
    """Two questions for each picture, far apart in the file. `lengths` is how many prompt lengths occur."""
    folder.mkdir(parents=True, exist_ok=True)
    pictures, random = max(1, count // 2), np.random.default_rng(0)
    for index in range(pictures):
        noise_image(seed=index).save(folder / f"{index}.png")
    rows = [
        {
            "image": f"{index % pictures}.png",
            "prompt": QUESTION.replace("cat", "dog" if index >= pictures else "cat")
            + " the" * random.integers(lengths),
            "answer": "Left",
            "versus": "Right",
            **{name: column(index) for name, column in columns.items()},
        }
        for index in range(count)
    ]
    path = folder / "data.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
