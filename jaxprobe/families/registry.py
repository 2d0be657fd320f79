"""Which family a checkpoint belongs to. Every concrete `Family` in this package is found here."""

import importlib
import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jaxprobe.core.errors import InputError
from jaxprobe.families.family import Family, Published


@cache
def families() -> tuple[type[Family], ...]:
    modules = [
        importlib.import_module(f"{__package__}.{module.name}")
        for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    ]
    return tuple(
        kind
        for module in modules
        for kind in vars(module).values()
        if inspect.isclass(kind) and kind.__module__ == module.__name__ and issubclass(kind, Family)
        if not inspect.isabstract(kind)
    )


def catalogue() -> list[tuple[type[Family], Published]]:
    return [(family, record) for family in families() for record in vars(family).get("published", ())]


def records() -> list[dict[str, Any]]:
    return [{"name": record.name, "family": family.name, **vars(record)} for family, record in catalogue()]


def family_of(settings: Mapping[str, Any]) -> type[Family]:
    if settings.get("quantization_config"):
        raise InputError("The config setting quantization_config is not implemented. Use the unquantized checkpoint.")
    matching = [family for family in families() if family.matches(settings)]
    if not matching:
        raise InputError(
            f"The model type {settings.get('model_type')!r} is not supported. Supported: "
            f"{', '.join(dict.fromkeys(family.name for family in families()))}. See `jaxprobe models`."
        )
    (family,) = matching
    return family
