"""A sparse dictionary at its place in a model: reading its features, editing them and sweeping them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from jaxprobe.devices.mesh import put
from jaxprobe.engine.context import Context
from jaxprobe.engine.unedited import unedited_outputs
from jaxprobe.engine.variants import numbered, vary
from jaxprobe.errors import InputError, located, unknown
from jaxprobe.interventions.captures import Capture
from jaxprobe.interventions.edits import Edit, affine, edit
from jaxprobe.interventions.groups import Where
from jaxprobe.interventions.indices import check_range
from jaxprobe.interventions.metrics import MetricLike, margin
from jaxprobe.interventions.operations import Operation
from jaxprobe.interventions.sites import SITES, SiteName, editable_site
from jaxprobe.model.binding import sizes_at
from jaxprobe.model.model import Model, Params
from jaxprobe.nn.decoder import Network
from jaxprobe.nn.ops import contract
from jaxprobe.prompts.selectors import Selector, select
from jaxprobe.representations.coder import Coder
from jaxprobe.representations.dictionary_files import Stored, find_weights, read_dictionary
from jaxprobe.representations.hook_names import UNGAINED, find_site
from jaxprobe.sweeps.descriptions import described
from jaxprobe.sweeps.effects import marked, tokens_name
from jaxprobe.sweeps.estimates import Estimate
from jaxprobe.sweeps.methods import over_prompts_by, sweep_by
from jaxprobe.sweeps.neurons import ranked_by_size
from jaxprobe.sweeps.pending import Options, Prompts, then
from jaxprobe.util.arrays import AnyArray, as_array, is_traced
from jaxprobe.util.files import File

_MLP_INPUTS = ("mlp_in", "resid_mid")
_METHODS = ("screened", "gradient", "exact")
_AT_ONCE = 2**24  # values of features

_encode, _decode = jax.jit(Coder.encode), jax.jit(Coder.decode)


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A sparse autoencoder, or a transcoder for one layer's MLP. `jp.Dictionary.load` reads one.

    Attributes:
        site: The site whose activations it encodes. At a site with heads, it takes them end to end.
        layer: The layer.
        output_site: The site that it decodes to and edits: `mlp_out` for a transcoder, and otherwise `site`.
        size: The number of features.

    Example:
        ```python
        dictionary = jp.Dictionary.load("dictionary", model)
        x = jp.collect(model, params, prompt, dictionary.site, layers=dictionary.layer, per_token=True)[:, 0]
        features = dictionary.encode(x)
        print(features.shape, dictionary.decode(features, x).shape)
        silenced = dictionary.edit(features=[3, 7], scale=0, at="text")
        print(jp.margin(model.apply(params, prompt, silenced)))
        ```
    """

    site: SiteName
    layer: int
    output_site: SiteName
    size: int
    coder: Coder = field(repr=False)

    @classmethod
    def load(cls, path: File, model: Model, *, site: SiteName | None = None, layer: int | None = None) -> Self:
        """Reads a dictionary as SAELens, sparsify or Gemma Scope 1 or 2 store it.

        Args:
            path: Its folder, or `owner/repository/folder` on the hub, with an optional `@revision`.
            model: The model to apply it to. Only the width is checked, so a language model's dictionary can be tried
                on a vision-language model that was built from it.
            site: The site that it reads, in place of the one that its files name.
            layer: The layer, in place of the one that its files name.

        Returns:
            The dictionary, in float32 on the model's devices.
        """
        return cls.fitted(read_dictionary(find_weights(path)), model.network, site, layer).placed(model)

    @classmethod
    def fitted(cls, stored: Stored, network: Network, site: Any, layer: int | None) -> Self:
        # Still on the host, and checked without the model's weights.
        coder, config = stored.coder, network.decoder.config
        named_site, named_layer = find_site(config, stored.reads)
        if stored.sites and site not in (None, *stored.sites):
            raise InputError(
                f"Outside its repository's folder, this dictionary can be read only at {', '.join(stored.sites)}. "
                "Keep the published path, which tells what kind it is."
            )
        if stored.reads.endswith(UNGAINED) and site in (None, "resid_mid"):
            coder = coder.replace(rms_eps=config.norm_eps)
            named_site = named_site if coder.transcodes else None
        site, layer = site or named_site, named_layer if layer is None else layer
        if site is None or layer is None:
            told = (
                f"reads {stored.reads!r}, which is no site of this model" if stored.reads else "does not name its site"
            )
            raise InputError(f"The dictionary {told}. If you know where it belongs, give its site and its layer.")
        record, sizes = editable_site(site), sizes_at(network, site)
        with located("The dictionary does not fit this model. "):
            check_range(np.array(layer), sizes.layers, record.counted("layer"))
            if record.is_map or not record.in_layers(sizes)[layer]:
                raise InputError(f"Layer {layer} has no vectors at {site}.")
            if site == "z" and config.recurrence:
                raise InputError(
                    "With recurrent layers, z is padded to one shape, for which dictionaries are not implemented."
                )
            widths = {coder.encoder.shape[1], coder.decoder.shape[1]}
            if widths != {width := int(np.prod(record.sizes(sizes, 0, None)))}:
                raise InputError(f"Its width is {' and '.join(map(str, sorted(widths)))}, and {site} has {width}.")
            writes = find_site(config, stored.writes) if stored.writes else ("mlp_out", named_layer)
            if coder.transcodes and (site not in _MLP_INPUTS or writes != ("mlp_out", named_layer)):
                raise InputError(
                    f"A transcoder leads from an MLP's input to its mlp_out, not to {stored.writes or site}."
                )
        return cls(site, int(layer), "mlp_out" if coder.transcodes else site, len(coder.encoder), coder)

    def placed(self, model: Model) -> Self:
        return replace(self, coder=put(model.mesh, self.coder))

    def encode(self, activations: Float[AnyArray, "... width"] | xr.DataArray) -> Float[Array, "... feature"]:
        """Gives each vector's features, most of which are 0.

        Args:
            activations: Vectors of the dictionary's site and layer, along the last axis. At a site with heads, the last
                two axes may be `[head, feature]`, as `jp.collect` gives them.

        Returns:
            The features' activations.
        """
        return _encode(self.coder, self._vectors(activations))

    def decode(
        self,
        features: Float[AnyArray, "... feature"],
        activations: Float[AnyArray, "... width"] | xr.DataArray | None = None,
    ) -> Float[Array, "... width"]:
        """Gives the vectors at `output_site` that features stand for.

        Args:
            features: The features' activations, along the last axis.
            activations: What was encoded. It is needed if the dictionary normalises its input or has a skip connection.

        Returns:
            The reconstruction, with any heads end to end.
        """
        if (features := as_array(features, np.float32)).shape[-1:] != (self.size,):
            raise InputError(f"Expected a last axis of {self.size} features, not shape {features.shape}.")
        if activations is None and self.coder.needs_input:
            raise InputError("This dictionary normalises its input or has a skip connection. Give `activations` too.")
        return _decode(self.coder, features, None if activations is None else self._vectors(activations))

    def edit(
        self,
        features: int | Sequence[int] | None = None,
        scale: Any = 1.0,
        shift: Any = 0.0,
        *,
        at: Where | None = None,
    ) -> Edit:
        """Makes the edit that turns each chosen feature's activation `a` into `a * scale + shift`.

        Only the change is decoded, and added to the model's own activations. So the reconstruction error is kept, and
        an edit with the default `scale` and `shift` changes nothing.

        Args:
            features: A feature or a list of them. The default is every feature.
            scale: A number, or one for each chosen feature. A scale of 0 ablates them.
            shift: A number, or one for each chosen feature. With a scale of 0, it clamps them.
            at: The tokens to edit. The default is every token.

        Returns:
            The edit, for `model.apply`, `jp.generate` or a sweep.
        """
        listed = None if features is None else self.listed(features)
        count = self.size if listed is None else len(listed)
        values = [as_array(own, np.float32) for own in (scale, shift)]
        if any(own.shape not in ((), (count,)) for own in values):
            raise InputError(f"`scale` and `shift` are each one number, or one for each of the {count} features.")
        made = edit(self.output_site, _autoencoded, self.coder, listed, *values, layers=self.layer, at=at)
        if self.coder.transcodes:
            return made.replace(operation=Operation(_transcoded, per_vector=True, reads=self.site))
        return made.replace(operation=Operation(_autoencoded, per_vector=True, joins_heads=True))

    def listed(self, features: Any) -> Int[AnyArray, " listed"]:
        listed = as_array(features)
        if listed.ndim > 1 or (listed.size and listed.dtype.kind not in "iu"):
            raise InputError(f"Features are given by their numbers, not as {str(features)[:80]}.")
        if not is_traced(listed):
            check_range(np.asarray(listed), self.size, "feature")
            if len(np.unique(listed)) < listed.size:
                raise InputError("A feature is listed twice. List each once.")
        return listed.reshape(-1).astype(np.int32)

    def _vectors(self, activations: Any) -> Float[AnyArray, "... width"]:
        x, width = as_array(activations, np.float32), self.coder.encoder.shape[1]
        if SITES[self.site].has_heads and x.shape[-1:] != (width,) and np.prod(x.shape[-2:]) == width:
            return x.reshape(*x.shape[:-2], width)
        if x.shape[-1:] != (width,):
            raise InputError(
                f"Expected vectors of {self.site} along the last axis, which has {width}, not shape {x.shape}."
            )
        return x


def _transcoded(y: Array, x: Array, coder: Coder, listed: Array | None, scale: Array, shift: Array) -> Array:
    x = x.astype(jnp.float32)
    return y + coder.written(coder.encode(x, listed) * (scale - 1) + shift, x, listed)


def _autoencoded(x: Array, *arguments: Any) -> Array:
    return _transcoded(x, x, *arguments)


def sweep_features(
    model: Model,
    params: Params,
    prompt: Prompts,
    dictionary: Dictionary,
    metric: MetricLike = margin,
    *,
    at: Selector = "all",
    features: Sequence[int] | None = None,
    method: Literal["screened", "gradient", "exact"] = "screened",
    candidates: int | None = None,
    **options: Unpack[Options],
) -> xr.DataArray:
    """Ranks a dictionary's features by a gradient's estimate of their ablation, and measures the strongest exactly.

    Args:
        model: The model, from `jp.load`.
        params: Its weights.
        prompt: One prompt, or a list of them, which gives the result a leading dimension `example`. The same features
            are then measured on all.
        dictionary: The dictionary. All variants share its one copy.
        metric: What to measure. It must return one number.
        at: The tokens at which a feature is set to 0.
        features: The features to sweep. By default, all of them.
        method: `screened` measures the features whose estimates are largest in size, `gradient` only estimates, and
            `exact` measures every one.
        candidates: For `screened`, the number of features to measure. The default is 64.
        **options: `fixed`, `cache`, `progress` and `noise_floor`, as described in `jp.sweep`.

    Returns:
        The effects, labelled `[feature]`, with the unablated metric in the coordinate `baseline`. The coordinate
        `exact` marks those that were measured. A feature that is not active has no effect.

    Example:
        ```python
        dictionary = jp.Dictionary.load("dictionary", model)
        effects = jp.sweep_features(model, params, prompt, dictionary, at="text", candidates=5)
        print(effects.where(effects.exact).to_series().dropna())
        ```
    """
    if not isinstance(dictionary, Dictionary):
        raise InputError(f"Expected a dictionary from jp.Dictionary.load, not {type(dictionary).__name__}.")
    if method not in _METHODS:
        raise unknown("method for features", method, _METHODS)
    how = ranked_by_size(method, candidates)
    site, layer = dictionary.output_site, dictionary.layer
    how.check(site, metric)
    listed = np.arange(dictionary.size, dtype=np.int32) if features is None else np.asarray(dictionary.listed(features))
    if not len(listed):
        raise InputError("`features` is empty. List some, or leave it out for all.")

    def start(context: Context) -> Any:
        context, group = context.with_cache(), select(context.prompt, at, site)
        edits = vary(dictionary.edit(0, 0, at=group))
        edits = edits.replace(extras=(edits.extras[0], listed[:, None], *edits.extras[2:]))

        def by_cell(estimate: Estimate) -> Float[np.ndarray, " feature"]:
            wanted: dict[str, Any] = {dictionary.site: True}
            values = unedited_outputs(context, Capture(layers=layer, **wanted)).captured[dictionary.site]
            slopes = estimate.slopes_at(affine(site, shift=np.zeros_like(values), layers=layer, at=group))
            by_token = (own.reshape(-1, *values.shape[-2:]).swapaxes(0, 1) for own in (values, slopes))
            return np.asarray(_ablation_estimates(dictionary.coder, *by_token, group.mask))[listed]

        swept = sweep_by(how, context, [numbered(edits)], metric, {"feature": listed.tolist()}, by_cell)
        name = tokens_name(context.prompt, at, site)
        return then(
            swept, lambda own: described(marked(own, site), "features", at=name, site=site).assign_attrs(at=name)
        )

    return over_prompts_by(how, model, params, start, options, prompt)


@jax.jit
def _ablation_estimates(
    coder: Coder, x: Float[Array, "token head size"], slopes: Float[Array, "token head size"], chosen: Array
) -> Float[Array, " feature"]:
    """Each feature's activations times the metric's slope along its decoder row, summed over the chosen tokens."""
    block = max(1, min(len(x), _AT_ONCE // len(coder.encoder)))
    padded = (jnp.pad(own.reshape(len(own), -1), ((0, -len(own) % block), (0, 0))) for own in (x, slopes, chosen))

    def add(total: Array, tokens: tuple[Array, ...]) -> tuple[Array, None]:
        x, slopes, chosen = tokens
        along = contract("to,fo->tf", slopes * coder.unit(x), coder.decoder)
        return total - jnp.sum(coder.encode(x) * along, 0, where=chosen), None

    blocks = tuple(own.reshape(-1, block, own.shape[1]) for own in padded)
    return jax.lax.scan(add, jnp.zeros(len(coder.encoder)), blocks)[0]
