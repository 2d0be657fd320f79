"""Metrics: from a baseline pass and an edited pass to numbers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxprobe.errors import InputError
from jaxprobe.interventions.captures import Capture, Outputs
from jaxprobe.util.text import short_repr

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True, eq=False)
class Metric(Generic[Result]):
    """A measure of an edited forward pass, against the unedited one. `jp.margin` is an example.

    Attributes:
        function: Called as `function(baseline, edited, *args)` with two `Outputs`, under `jit`. It returns an array
            or a pytree of arrays.
        capture: The activations that the function reads, if any.
        args: Further arguments. They are traced, so one compilation serves many examples.
        name: What results and reports call the metric.

    Example:
        ```python
        def length(baseline, edited):
            return jnp.linalg.norm(edited.resid_post[-1, 0])


        metric = jp.Metric(length, jp.Capture(resid_post=prompt.last), name="length")
        print(metric(model.apply(params, prompt, capture=metric.capture)))
        ```
    """

    function: Callable[..., Result]
    capture: Capture | None = None
    args: tuple[Any, ...] = ()
    name: str = "metric"

    def __call__(self, baseline: Outputs, edited: Outputs | None = None) -> Result:
        """Measures a forward pass.

        Args:
            baseline: The outputs of the unedited pass.
            edited: The outputs of the edited pass. If it is left out, `baseline` itself is measured.

        Returns:
            What the metric's function returns.
        """
        return self.function(baseline, baseline if edited is None else edited, *self.args)

    def __repr__(self) -> str:
        return short_repr(self, repr(self.name), capture=self.capture)


@dataclass(frozen=True, eq=False)
class PerPrompt(Generic[Result]):
    """A metric whose capture or arguments depend on the prompt, for a sweep over several prompts.

    Attributes:
        build: A function from a prompt to its `Metric`. The metrics should share one function, so that it compiles
            once.
        name: What results and reports call the metric.

    Example:
        ```python
        def on_image(baseline, edited, is_image):
            return jnp.sum(edited.pattern.mean((0, 1, 2)) * is_image)


        attention = jp.PerPrompt(lambda own: jp.Metric(on_image, jp.Capture(pattern=own.last), (own.image.mask,)))
        metric = attention(prompt)
        print(metric(model.apply(params, prompt, capture=metric.capture)))
        ```
    """

    build: Callable[[Any], Metric[Result]]
    name: str = "metric"

    def __call__(self, prompt: Any) -> Metric[Result]:
        """Builds the metric for one prompt.

        Args:
            prompt: The prompt that will be measured.

        Returns:
            That prompt's metric.
        """
        return self.build(prompt)

    def __repr__(self) -> str:
        return short_repr(self, repr(self.name))


MetricLike = Metric | PerPrompt | Callable[[Outputs, Outputs], Any]


def as_metric(metric: MetricLike, prompt: Any) -> Metric:
    if isinstance(metric, PerPrompt):
        metric = metric(prompt)
    if not callable(metric):
        raise InputError(f"Expected a metric such as jp.margin, or a function of (baseline, edited), not {metric!r}.")
    metric = metric if isinstance(metric, Metric) else Metric(metric)
    try:
        inspect.signature(metric.function).bind(None, None, *metric.args)
    except TypeError as error:
        raise InputError(f"A metric's function takes (baseline, edited) and then its args: {error}.") from error
    return metric


def _need_answers(outputs: Outputs, count: int, name: str) -> None:
    given = outputs.token_logprobs.shape[-2]
    if given < count:
        raise InputError(f"The {name} needs a prompt with {count} or more answers, and this one has {given}.")


def _scores(outputs: Outputs) -> Float[Array, "*batch answer"]:
    # One-token answers share their normaliser, so the compiler can drop the rest of the vocabulary.
    return outputs.token_logits[..., 0] if outputs.token_logits.shape[-1] == 1 else outputs.logprobs


def _margin(_: Outputs, edited: Outputs) -> Float[Array, "*batch"]:
    _need_answers(edited, 2, "margin")
    scores = _scores(edited)
    return scores[..., 0] - scores[..., 1]


def _choice_margin(_: Outputs, edited: Outputs) -> Float[Array, "*batch"]:
    _need_answers(edited, 2, "margin")
    scores = _scores(edited)
    return scores[..., 0] - scores[..., 1:].max(-1)


def _accuracy(baseline: Outputs, edited: Outputs) -> Float[Array, "*batch"]:
    lead = _choice_margin(baseline, edited)
    return jnp.where(jnp.isnan(lead), jnp.nan, (lead > 0).astype(jnp.float32))


def _logprob(_: Outputs, edited: Outputs) -> Float[Array, "*batch"]:
    _need_answers(edited, 1, "log-probability")
    return edited.logprobs[..., 0]


def _kl(baseline: Outputs, edited: Outputs) -> Float[Array, "*batch"]:
    log_p, log_q = jax.nn.log_softmax(baseline.next_logits), jax.nn.log_softmax(edited.next_logits)
    return jnp.maximum(jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1), 0)  # rounding can dip below


def _flip(baseline: Outputs, edited: Outputs) -> Float[Array, "*batch"]:
    has_rivals = edited.token_logprobs.shape[-2] > 1
    before, after = (outputs.logprobs if has_rivals else outputs.next_logits for outputs in (baseline, edited))
    flipped = jnp.argmax(before, -1) != jnp.argmax(after, -1)
    return jnp.where(jnp.isnan(after).any(-1), jnp.nan, flipped.astype(jnp.float32))


def _weighted_logprob(_: Outputs, edited: Outputs, weights: Float[Array, "*batch step"]) -> Float[Array, "*batch"]:
    return jnp.sum(edited.token_logprobs[..., 0, :] * weights, -1)


margin = Metric(_margin, name="margin")
"""The log-probability of the first answer less that of the second. For one-token answers, the logit difference."""

choice_margin = Metric(_choice_margin, name="margin")
"""The log-probability of the first answer less that of the likeliest other. With two answers, it is the margin."""

accuracy = Metric(_accuracy, name="accuracy")
"""1 if the first answer is likelier than every other, and otherwise 0."""

logprob = Metric(_logprob, name="logprob")
"""The log-probability of the first answer, or of the whole response."""

kl = Metric(_kl, name="kl")
"""The KL divergence of the next token's distribution, KL(baseline || edited), in nats."""

flip = Metric(_flip, name="flip")
"""1 if the edit changes the best answer, and otherwise 0. With fewer than two answers, it reads the best next token."""


def contrast(label: str, versus: str | None = None) -> PerPrompt[Array]:
    """A metric that compares the labelled spans of a response by their mean log-probability for each token.

    Args:
        label: The label of the spans whose tokens are averaged.
        versus: The label of the spans whose average is subtracted, if any.

    Returns:
        A metric for prompts that were made with `response` and `spans`.

    Example:
        ```python
        spans = [("circle", "real"), ("dog", "invented")]
        described = processor("What is there?", "photo.jpg", response="A circle and a dog.", spans=spans)
        metric = jp.contrast("invented", versus="real")(described)
        print(metric(model.apply(params, described)))
        ```
    """
    name = label if versus is None else f"{label} - {versus}"

    def build(prompt: Any) -> Metric[Array]:
        weights = prompt.label_weights(label) - (0 if versus is None else prompt.label_weights(versus))
        return Metric(_weighted_logprob, args=(weights,), name=name)

    return PerPrompt(build, name)
