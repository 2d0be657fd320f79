"""What each sweep does, in a sentence that its result carries as the attribute `description`."""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from jaxprobe.interventions.sites import VISION
from jaxprobe.sweeps.artifacts import Direction, HeadSet, head_names
from jaxprobe.util.text import listed

_NAMED = 10  # heads
_TOKENS = {
    "": "the chosen tokens",
    "all": "every token",
    "image": "the image tokens",
    "text": "the text after any picture",
    "last": "the last token",
    "reply": "the reply's tokens",
    "prompt": "the prompt's tokens",
}
_PATCHES = {"": "the chosen patches", "all": "every position", "image": "the picture's patches"}
_REPLACEMENTS = {"zero": "zeros", "mean": "its mean", "resample": "its value on another prompt"}
_PARTS = {
    "head": "each attention head",
    "mlp": "each layer's MLP",
    "attention": "each layer's attention",
    "layer": "each layer's attention and MLP",
}
_SITES = {"resid_post": "residual stream", "z": "head outputs"}


def tokens_in_words(name: str, in_tower: bool = False) -> str:
    return (_PATCHES if in_tower else _TOKENS).get(name, f"the {'patches' if in_tower else 'tokens'} `{name}`")


def describe_edits(edits: Sequence[object]) -> str:
    """Of what `ask` or an evaluation runs beside the unedited model."""

    def one(edit: object) -> str:
        if isinstance(edit, HeadSet):
            names = head_names(edit.heads)
            heads = (
                f"the head{'s' * (len(names) > 1)} {listed(names)}" if len(names) <= _NAMED else f"{len(names)} heads"
            )
            return f"{heads} {f'scaled by {edit.scale:g}' if edit.scale else 'zeroed'} at {tokens_in_words(edit.at)}"
        if isinstance(edit, Direction):
            verb = f"added {edit.scale:g} times" if edit.mode == "add" else "projected out"
            against = f" and subtracted at {tokens_in_words(edit.against)}" if edit.against else ""
            return f"a direction {verb} at `{edit.site}` of layer {edit.layer}, at {tokens_in_words(edit.at)}{against}"
        return "an edit from Python"

    return f"It also ran with {listed(list(dict.fromkeys(map(one, edits))))}."


def described(result: Any, sweep: str, **settings: Any) -> Any:
    return with_attributes(result, description=describe(sweep, settings))


def with_attributes(result: Any, **attributes: Any) -> Any:
    """On each variable, since one that is taken from a dataset does not get the dataset's."""
    if isinstance(result, xr.Dataset):
        return result.assign({name: own.assign_attrs(attributes) for name, own in result.items()})
    return result.assign_attrs(attributes)


def describe(sweep: str, settings: Mapping[str, Any]) -> str:
    """`settings` are named as the sweep's arguments are, so those of a run's manifest serve too."""
    in_tower = settings.get("tower") == "vision" or str(settings.get("site")).startswith(VISION)
    at, tower = tokens_in_words(settings.get("at") or "", in_tower), " of the vision tower" * in_tower
    replaced = f"was replaced by {_REPLACEMENTS[settings.get('ablation', 'zero')]}, at {at}"
    match sweep:
        case "heads":
            return f"The output of {_PARTS[settings.get('part', 'head')]}{tower} in turn {replaced}."
        case "head set":
            return f"For a set of heads together, and for control sets of as many, each head's output {replaced}."
        case "neurons":
            return f"Each neuron{tower} in turn {replaced}."
        case "features":
            return f"Each of the dictionary's features in turn was set to zero, at {at}."
        case "patch":
            return _patching(settings, in_tower)
        case "steer" if settings["mode"] == "add":
            return f"A direction was added at {at}, at each layer and strength in turn."
        case "steer":
            return f"A direction was projected out at {at}, at each layer in turn."
        case "knockout":
            where = "each layer" if settings["window"] == 1 else f"the {settings['window']} layers around each layer"
            heads = "each head of " * (settings["by"] == "head")
            return f"Attention from {at} to {tokens_in_words(settings['keys'])} was blocked, in {heads}{where} in turn."
        case "lens":
            return f"Each layer's output at {at} was read as if it were the last layer's. Nothing was edited."
        case "direct effects":
            return "The answer's logit was split into what each head and MLP writes straight into it."
    return ""


def _patching(settings: Mapping[str, Any], in_tower: bool) -> str:
    source, target = ("clean", "corrupt") if settings["direction"] == "denoise" else ("corrupt", "clean")
    by, at = settings["by"], settings.get("at")
    if at is None:
        at = {"position": "image" if in_tower else "text", "cell": "image"}.get(by, "all")
    at = tokens_in_words(at, in_tower)
    if by == "path":
        return (
            f"Each head's output on the {source} prompt, at {at}, was written into the {target} prompt's run, but only "
            f"where the receiving heads read it for their `{settings.get('site') or 'q'}`."
        )
    site = (settings.get("site") or ("z" if by == "head" else "resid_post")).removeprefix(VISION)
    groups = f" ({listed([f'`{name}`' for name in settings['groups']])})" if settings.get("groups") else ""
    part = {
        "group": f"one layer and token group{groups} at a time",
        "position": f"one layer and position at a time, within {at}",
        "cell": "one layer and image token at a time",
        "head": f"one head at a time, at {at}",
    }[by]
    what = _SITES.get(site, "activations")
    verb = "was" if site == "resid_post" else "were"
    where = f" at the site `{site}`" * (site not in _SITES) + " in the vision tower" * in_tower
    return f"The {source} prompt's {what}{where} {verb} patched into the {target} prompt's run, {part}."
