"""Generation, with edits and captures: greedy or sampled, from one prompt's logits or from a contrast of two."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int

from jaxprobe.devices.mesh import MODEL, map_rows, over_rows, paced, put, replicate, spread
from jaxprobe.errors import InputError, located
from jaxprobe.interventions.captures import Capture, Captured, Recording
from jaxprobe.interventions.checks import check_after_prefix
from jaxprobe.interventions.edits import Edit, Edits
from jaxprobe.interventions.extending import extend_edit, extend_recording, extend_tokens
from jaxprobe.interventions.groups import Group
from jaxprobe.interventions.sites import SITES
from jaxprobe.interventions.taps import Buffers
from jaxprobe.model import passes
from jaxprobe.model.binding import batch_axes, in_stack, stack_at
from jaxprobe.model.model import Model, Params
from jaxprobe.model.passes import Layers, Rows, State, bind_decoder, ends_of
from jaxprobe.model.samplers import Greedy, Sampler, Sampling
from jaxprobe.model.tower import encode_with
from jaxprobe.nn.config import DecoderConfig
from jaxprobe.nn.inputs import Inputs
from jaxprobe.nn.layer import Past
from jaxprobe.prompts.prompt import Batch, Prompt
from jaxprobe.util.arrays import AnyArray, as_row
from jaxprobe.util.lengths import length_bucket
from jaxprobe.util.text import brief, counted, short_repr

LogitsFunction = Callable[..., Any]  # of `(own)` or `(own, other)`, each `[vocabulary]`
_FEW_ROWS = 16


@dataclass(frozen=True)
class Generation:
    """A generated reply.

    Attributes:
        text: The reply, without special tokens or surrounding whitespace.
        ids: Its token ids, with the stop token if one came.
        logprobs: The log-probability that the model, with its edits, gives each of those tokens. It is taken before
            `logits`, the temperature, top-k and top-p, so it equals the score of a teacher-forced replay.
        truncated: Whether `max_new_tokens` was reached before a stop token.
        seen: The captured activations, without padding: each group's tokens in the prompt, and then its new ones. The
            last new token is never fed back, so it has none.
    """

    text: str
    ids: list[int]
    logprobs: Float[np.ndarray, " step"]
    truncated: bool
    seen: Captured

    def __repr__(self) -> str:
        seen = {"seen": self.seen} if self.seen.captured else {}
        return short_repr(self, brief(self.text), counted(len(self.ids), "token"), truncated=self.truncated, **seen)


class Request(NamedTuple):
    """A prompt with its edits and recordings, as a batch that is checked and encoded."""

    inputs: Inputs
    edits: tuple[Edit, ...] = ()
    recordings: tuple[Recording, ...] = ()
    seen: Mapping[str, list[np.ndarray]] = {}  # in the vision tower and the projector, for each row


class _Options(TypedDict, total=False):
    max_new_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int
    against: Prompt | tuple[Prompt, Edits] | None
    logits: LogitsFunction | None


@overload
def generate(  # type: ignore[overload-overlap]
    model: Model,
    params: Params,
    prompt: Batch,
    edits: Edits = None,
    capture: Capture | None = None,
    *,
    samples: None = None,
    **options: Unpack[_Options],
) -> list[Generation]: ...
@overload
def generate(  # type: ignore[overload-overlap]
    model: Model,
    params: Params,
    prompt: Batch,
    edits: Edits = None,
    capture: Capture | None = None,
    *,
    samples: int,
    **options: Unpack[_Options],
) -> list[list[Generation]]: ...
@overload
def generate(
    model: Model,
    params: Params,
    prompt: Prompt,
    edits: Edits = None,
    capture: Capture | None = None,
    *,
    samples: None = None,
    **options: Unpack[_Options],
) -> Generation: ...
@overload
def generate(
    model: Model,
    params: Params,
    prompt: Prompt,
    edits: Edits = None,
    capture: Capture | None = None,
    *,
    samples: int,
    **options: Unpack[_Options],
) -> list[Generation]: ...
def generate(
    model: Model,
    params: Params,
    prompt: Prompt,
    edits: Edits = None,
    capture: Capture | None = None,
    *,
    max_new_tokens: int = 64,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    samples: int | None = None,
    against: Prompt | tuple[Prompt, Edits] | None = None,
    logits: LogitsFunction | None = None,
) -> Generation | list[Generation] | list[list[Generation]]:
    """Generates a reply, with edits and captures. It is greedy by default, whatever sampling the checkpoint suggests.

    An edit or a capture reaches the new tokens if its group does. `prompt.reply` is only those, `~prompt.reply` is only
    the prompt, and `prompt.all` and `prompt.text` are both. Values that are given token by token apply to the prompt
    alone.

    Any of `temperature`, `top_k`, `top_p` and `samples` turns sampling on. The random numbers depend only on the seed,
    the sample's number, and the prompt's own tokens and pictures. So a prompt gets the same ones in any batch and under
    any edit, and two different prompts get independent ones.

    Args:
        model: The model.
        params: The model's parameters.
        prompt: A prompt or a batch. It may be encoded or prefilled, and its answers are ignored.
        edits: An edit, or a list of edits that apply in order.
        capture: The activations to read.
        max_new_tokens: The most tokens to generate.
        temperature: What the logits are divided by. When sampling, the default is 1. A temperature of 0 is greedy.
        top_k: Draw only among this many likeliest tokens.
        top_p: Of those, draw only among the fewest likeliest tokens that hold this much of the probability.
        seed: The seed of the draws. Greedy decoding makes none.
        samples: How many replies to draw. The prompt is run once for all of them.
        against: A second prompt, or a pair of one and its own edits. It is fed the same new tokens, and its logits go
            to `logits`. It may have another length, another picture or none. For a batch, it is a batch of equal size.
        logits: A JAX function from the next token's logits, `(own)` or with `against` `(own, other)`, to those from
            which the token is chosen. Each is `[vocabulary]`, and an entry of `-inf` rules a token out.

    Returns:
        The reply, or with `samples` a list of replies. For a batch, a list with that result for each row.

    Example:
        ```python
        capture = jp.Capture(pattern=prompt.last | prompt.reply)
        reply = jp.generate(model, params, prompt, capture=capture, max_new_tokens=4)
        print(reply.text, reply.seen.pattern.shape)  # query n is the attention that chose token n

        def contrast(own, other):
            return 2 * own - other

        replies = jp.generate(model, params, prompt, against=corrupt, logits=contrast, samples=3, max_new_tokens=4)
        print([reply.text for reply in replies])
        ```
    """
    sampling, config = Sampling(temperature, top_k, top_p, seed, samples), model.config
    adjust = checked_logits(config, logits, against is not None)
    requests = [_prepared(model, params, prompt, edits, capture, max_new_tokens)]
    if against is not None:
        other, its_edits = against if isinstance(against, tuple | list) and len(against) == 2 else (against, None)
        with located("In `against`: "):
            _check_alike(prompt, other, its_edits)
            requests.append(_prepared(model, params, other, its_edits, None, max_new_tokens))
    chat, room, each = prompt.rows[0].chat, length_bucket(max_new_tokens), int(samples or 1)
    stop_ids = np.array(chat.stop_ids, np.int32)
    found = decode(config, params, requests, stop_ids, max_new_tokens, room, sampling.sampler(prompt), adjust, each)
    decoded, captured = jax.device_get(found)

    ends = np.asarray(requests[0].inputs.scoring.reads)[:, 0] + 1
    by_row: list[list[Generation]] = [[] for _ in ends]
    for index, count in enumerate(decoded.length):
        ids, logprobs = decoded.ids[index, :count].tolist(), decoded.logprobs[index, :count]
        if not np.isfinite(logprobs).all():
            raise _not_finite(logits is not None)
        row, stopped = index // each, decoded.stopped[index]
        text = chat.tokenizer.decode(ids[:-1] if stopped else ids, skip_special_tokens=True).strip()
        seen = {
            recording.site: _trim(recording, captured[recording.site][index], row, int(ends[row]), int(count) - 1)
            for recording in requests[0].recordings
        }
        seen |= {site: rows[row] for site, rows in requests[0].seen.items()}
        by_row[row].append(Generation(text, ids, logprobs, not stopped, Captured(seen)))
    replies = [own[0] for own in by_row] if samples is None else by_row
    return replies if prompt.is_batch else replies[0]


def _prepared(
    model: Model, params: Params, prompt: Prompt, edits: Edits, capture: Capture | None, max_new_tokens: int
) -> Request:
    edits, recordings = model.checked(prompt, edits, capture, generating=True)
    check_after_prefix(prompt.inputs.prefix, edits, recordings)
    check_room(model.config, prompt, max_new_tokens)
    inputs, captured = encode_with(model.network, params, prompt, edits, recordings)
    seen = {own.site: _by_row(model, prompt, own, captured[own.site]) for own in recordings if own.site in captured}
    edits = in_stack(edits, "decoder")
    recordings = tuple(_on_prompt(recording, prompt) for recording in in_stack(recordings, "decoder"))
    if not prompt.is_batch:
        inputs = as_row(inputs)
        edits = tuple(edit.map_groups(as_row) for edit in edits)
        recordings = tuple(
            recording.replace(at=as_row(recording.at), positions=as_row(recording.positions))
            for recording in recordings
        )
    return Request(inputs, edits, recordings, seen)


def _by_row(model: Model, prompt: Prompt, recording: Recording, values: Array) -> list[np.ndarray]:
    """What was captured before the decoder, without its padding."""
    branch = np.atleast_2d(stack_at(model.network, prompt, recording.site).tokens.branch)
    filled = branch == 0 if recording.positions is None else np.atleast_2d(recording.positions) >= 0
    rows = [
        own[..., kept, :]
        for own, kept in zip(np.asarray(values if prompt.is_batch else values[None]), filled, strict=True)
    ]
    if not SITES[recording.site].is_map:
        return rows
    return [own[..., real == 0] for own, real in zip(rows, branch, strict=True)]


def _check_alike(prompt: Prompt, other: object, its_edits: object) -> None:
    if not isinstance(other, Prompt) or isinstance(its_edits, Prompt):
        raise InputError("Give a prompt made by the processor, or a pair of one and its edits. jp.batch joins several.")
    if other.tokens.ids.shape[:-1] != prompt.tokens.ids.shape[:-1]:
        wanted = f"a batch of {len(prompt.tokens.ids)}, with a row for each" if prompt.is_batch else "a single prompt"
        raise InputError(f"The two prompts must have as many rows. Give {wanted}.")


def checked_logits(config: DecoderConfig, logits: LogitsFunction | None, has_other: bool) -> Partial | None:
    """The function as a pytree, once it is known to map logits to logits. A `Partial`'s own arguments stay traced."""
    if logits is None:
        if has_other:
            raise InputError("`against` needs `logits` to combine the two, as in lambda own, other: 2 * own - other.")
        return None
    row = jax.ShapeDtypeStruct((config.vocabulary,), jnp.float32)
    wanted = f"`logits` must map {'(own, other)' if has_other else '(own), or with `against` (own, other),'} to floats"
    try:
        function = logits if isinstance(logits, Partial) else Partial(logits)
        found = jax.eval_shape(lambda own, rows: own(*rows), function, [row] * (1 + has_other))
    except (TypeError, IndexError) as error:  # JAX's errors about traced values are among these
        cause = str(error).partition("\n")[0]
        raise InputError(f"{wanted}, using jax.numpy and no `if` on their values. It failed: {cause}") from error
    if getattr(found, "shape", None) != row.shape or not jnp.issubdtype(found.dtype, jnp.floating):
        raise InputError(f"{wanted} of the same shape, {row.shape}. It returned {found}.")
    return function


def _not_finite(is_adjusted: bool) -> InputError:
    if is_adjusted:
        return InputError(
            "Generation met a non-finite logit, or `logits` returned NaN, +inf or only -inf. Make it leave one token "
            "finite and rule the others out with jnp.where, or weaken the edit."
        )
    return InputError("Generation met a non-finite logit. Weaken the edit, or check the weights.")


def check_room(config: DecoderConfig, prompt: Prompt, max_new_tokens: int) -> None:
    ends = np.atleast_1d(prompt.inputs.scoring.reads[..., 0]) + 1
    if not 1 <= max_new_tokens <= config.context - ends.max():
        raise InputError(
            f"max-new-tokens must lie between 1 and {config.context - ends.max():,}, which is what the prompt "
            f"leaves of the model's context length; it is {max_new_tokens:,}."
        )


def _on_prompt(recording: Recording, prompt: Prompt) -> Recording:
    group = prompt.all if recording.at is None else recording.at
    group = Group(group.mask & (prompt.tokens.branch == 0), group.generated, group.real)
    return recording.replace(at=group, positions=group.positions)


def _trim(recording: Recording, values: np.ndarray, row: int, end: int, fed: int) -> Any:
    assert recording.at is not None and recording.positions is not None
    positions = recording.positions[row]
    new = len(positions) + np.arange(fed if recording.at.generated[row] else 0)
    values = values[..., np.concatenate([np.flatnonzero(positions >= 0), new]), :]
    return values[..., : end + fed] if SITES[recording.site].is_map else values


class Decoded(NamedTuple):
    ids: Int[AnyArray, "row step"]
    logprobs: Float[AnyArray, "row step"]  # NaN where no token could be chosen
    length: Int[AnyArray, " row"]
    stopped: Bool[AnyArray, " row"]


@dataclass
class _Stream:
    """One request while it is decoded. Its rows are the samples of the first prompt, then of the second, and so on."""

    rows: Rows
    state: State
    last: Int[AnyArray, " #row"]  # the prompt's last token
    keep: int  # the length of the caches
    caches: list[Past]


def decode(
    config: DecoderConfig,
    params: Params,
    requests: Sequence[Request],
    stop_ids: Int[np.ndarray, " stop"],
    limit: int,
    room: int,
    sampler: Sampler | None = None,
    adjust: Partial | None = None,
    samples: int = 1,
) -> tuple[Decoded, dict[str, Array]]:
    """Up to `limit` tokens for each sample of each row. The cache and each recording get `room` slots for new tokens.

    All requests are fed the same tokens, which `sampler` chooses from the first one's logits, or from `adjust` of all.
    New tokens follow each row's own prompt, so their positions equal those of a teacher-forced replay.
    """
    mesh, layers, ends = config.runtime.mesh, Layers(config, params), ends_of(params)
    streams = [_after_prompt(config, layers, ends, request, room, samples) for request in requests]

    blank = np.zeros((len(requests[0].inputs.tokens.ids) * samples, room), np.int32)
    nothing = Decoded(blank, blank.astype(np.float32), blank[:, 0], blank[:, 0] > 0)
    sampler, adjust, stop_ids, decoded = put(mesh, (sampler or Greedy(), adjust, stop_ids, nothing))
    few_on_cpu = config.runtime.platform == "cpu" and mesh is None and len(blank) <= _FEW_ROWS
    one_token = config.running(halved=few_on_cpu and layers[0].weights["up"].dtype == jnp.float32)
    for step in range(limit):
        tops = [_Top(own.state.resid, own.rows.start, own.last) for own in streams]
        decoded, following = _choose(one_token, ends, sampler, adjust, decoded, tops, step, stop_ids)
        if step + 1 == limit or np.all(np.asarray(decoded.stopped)):
            break
        for own, (fed, position) in zip(streams, following, strict=True):
            own.rows, own.state = own.rows._replace(start=position), State(fed, own.state.buffers)
        for number, layer in enumerate(layers):
            for own in streams:
                stepped = passes.step_in_place(one_token, own.keep, layer, own.rows, own.state, own.caches[number])
                own.state, own.caches[number] = paced(mesh, stepped)
    return decoded, _read(config, ends, streams[0].rows, streams[0].state.buffers)


def _after_prompt(
    config: DecoderConfig, layers: Layers, ends: Params, request: Request, room: int, samples: int
) -> _Stream:
    """Runs each prompt once, and gives each of its samples a copy of what that left."""
    (inputs, edits, recordings, _), mesh = request, config.runtime.mesh
    prefix, length, batch = inputs.prefix, inputs.tokens.length, len(inputs.tokens.ids)
    start = np.zeros(batch, np.int32) if prefix is None else prefix.start(length)
    rows = _extended(config, room, inputs.replace(features=None, prefix=None), start, edits, recordings)
    state = passes.embed(config, length if prefix is None else prefix.count, ends, rows, inputs.features)
    keep, (last, end), caches = length + room, put(mesh, [inputs.scoring.reads[:, 0] + step for step in (0, 1)]), []
    for number, layer in enumerate(layers):
        past = None if prefix is None else prefix.cache[number]
        state, cache = paced(mesh, passes.step(config, keep, layer, rows, state, past))
        cache = passes.settled(mesh, layer, cache, end)
        caches.append(cache if samples == 1 else paced(mesh, _copies(mesh, samples, MODEL, cache)))
    state = State(state.resid, state.buffers)
    if samples > 1:
        state, (rows, last) = _copies(mesh, samples, None, state), _for_samples(mesh, samples, (rows, last))
    return _Stream(rows, state, last, keep, caches)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _copies(mesh: Mesh | None, samples: int, then: str | None, tree: Any) -> Any:
    return spread(mesh, jax.tree.map(lambda leaf: jnp.repeat(leaf, samples, 0), tree), then)


@partial(jax.jit, static_argnums=(0, 1))
def _for_samples(mesh: Mesh | None, samples: int, tree: Any) -> Any:
    """For what is only read, so that a leaf which all rows share stays shared."""
    return replicate(mesh, jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else jnp.repeat(leaf, samples, 0), tree))


@partial(jax.jit, static_argnums=(0, 1))
def _extended(
    config: DecoderConfig,
    room: int,
    inputs: Inputs,
    start: Int[Array, " batch"],
    edits: tuple[Edit, ...],
    recordings: tuple[Recording, ...],
) -> Rows:
    old = inputs.tokens.length

    def one(inputs: Inputs, start: Int[Array, ""], edits: tuple[Edit, ...], recordings: tuple[Recording, ...]) -> Rows:
        end = inputs.scoring.reads[0] + 1
        edits = tuple(extend_edit(edit, end, old, old + room) for edit in edits)
        recordings = tuple(extend_recording(recording, end, room) for recording in recordings)
        return Rows(extend_tokens(inputs.tokens, end, old + room), start, edits, recordings)

    rows = jax.vmap(one, (0, 0, *batch_axes(edits, recordings)))(inputs, start, edits, recordings)
    return replicate(config.runtime.mesh, rows)


class _Top(NamedTuple):
    """A stream's residual after the last layer. It begins at `start`, and the prompt ends at `last`."""

    resid: Float[Array, "row _token width"]
    start: Int[Array, " #row"]
    last: Int[Array, " #row"]


@partial(jax.jit, static_argnums=0)
def _choose(
    config: DecoderConfig,
    ends: Params,
    sampler: Sampler,
    adjust: Partial | None,
    decoded: Decoded,
    tops: list[_Top],
    step: Int[Array, ""],
    stop_ids: Int[Array, " stop"],
) -> tuple[Decoded, list[tuple[Float[Array, "row 1 width"], Int[Array, " #row"]]]]:
    """The next token, and for each stream its embedding and its position."""
    mesh, decoder, rows = config.runtime.mesh, bind_decoder(config, ends), jnp.arange(len(decoded.ids))
    logits = [map_rows(mesh, decoder.unembed)(top.resid[rows, top.last + step - top.start]) for top in tops]
    adjusted = logits[0] if adjust is None else map_rows(mesh, adjust)(*logits).astype(jnp.float32)
    token = sampler(adjusted, step)
    logprob = jax.nn.log_softmax(logits[0])[rows, token]
    if adjust is not None:
        is_sound = jnp.all(adjusted < jnp.inf, -1) & jnp.any(adjusted > -jnp.inf, -1)  # NaN fails both
        logprob = jnp.where(is_sound & jnp.all(logits[-1] < jnp.inf, -1), logprob, jnp.nan)
    decoded = Decoded(
        ids=decoded.ids.at[:, step].set(token),
        logprobs=decoded.logprobs.at[:, step].set(logprob),
        length=decoded.length + ~decoded.stopped,
        stopped=decoded.stopped | jnp.isin(token, stop_ids) | jnp.isnan(logprob),
    )
    fed = spread(mesh, decoder.look_up(token[:, None]))
    return replicate(mesh, decoded), [(fed, replicate(mesh, top.last + step + 1)) for top in tops]


@partial(jax.jit, static_argnums=0)
def _read(config: DecoderConfig, ends: Params, rows: Rows, buffers: Buffers) -> dict[str, Array]:
    def one(row: Rows, own: Buffers) -> dict[str, Array]:
        return bind_decoder(config, ends).read(row.tokens, row.recordings, own)

    return replicate(config.runtime.mesh, over_rows(config.runtime.mesh, one, rows, buffers))
