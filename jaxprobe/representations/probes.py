"""Linear probes: can a label be read from the activations? Whether the model uses it is a question for steering."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from jaxprobe.errors import InputError, unknown
from jaxprobe.model.model import Model
from jaxprobe.runs.statistics import RATE, Groups, caveats, pooled_mean
from jaxprobe.sweeps.artifacts import DIRECTION_SITES, Direction
from jaxprobe.util.progress import progress_bar
from jaxprobe.util.text import counted, short_repr

FOLDS = 5
MOST_CLASSES = 100
_PREDICTORS = ("probe", "shuffled", "majority")


@dataclass(frozen=True, eq=False)
class Probe:
    """A linear classifier for each layer. `jp.fit_probe` returns one.

    Attributes:
        scores: The held-out `accuracy` as `[predictor, layer]`, with a 95% interval in `accuracy_low` and
            `accuracy_high`. The predictors are the `probe`, one fitted to `shuffled` labels, and the `majority` class.
        vectors: For each layer and label, the normal to the boundary between that label and the others, as
            `[layer, label, feature]`. It is as long as the distance along it between the two sides' means. These are
            fitted to all examples.
    """

    scores: xr.Dataset
    vectors: xr.DataArray = field(repr=False)
    # The same as `[fold, layer, label, feature]`, each fitted without the examples whose `folds` name it.
    fold_vectors: Float[np.ndarray, "fold layer label feature"] = field(repr=False)
    folds: Int[np.ndarray, " example"] = field(repr=False)

    def direction(self, model: Model, label: Any, layer: int | None = None, at: str | None = None) -> Direction:
        """Makes the direction that moves an average example of the other labels to this label's side.

        Args:
            model: The model whose activations were probed.
            label: The label to steer towards.
            layer: The layer. By default, the first of those with the best accuracy.
            at: The name of the tokens to steer. By default, those that were collected.

        Returns:
            The direction, at the site that was probed.
        """
        site, vectors = self.vectors.attrs.get("site", "resid_post"), self.vectors
        check_direction_site(site)
        layer = int(self.scores.accuracy.sel(predictor="probe").idxmax()) if layer is None else layer
        for name, value in (("label", label), ("layer", layer)):
            if value not in vectors[name].values.tolist():
                raise unknown(f"probed {name}", value, map(str, vectors[name].values))
        if (at := at or vectors.attrs.get("at")) is None:
            raise InputError("The tokens of these activations have no name. Give `at`, such as last or image.")
        return Direction(model, vectors.sel(layer=layer, label=label).values, layer, at, site=site, name=str(label))

    def __repr__(self) -> str:
        accuracy = self.scores.accuracy.sel(predictor="probe")
        best = f"best held-out accuracy {float(accuracy.max()):.3f} at layer {int(accuracy.idxmax('layer'))}"
        return short_repr(self, counted(accuracy.size, "layer"), best, labels=self.vectors.label.values.tolist())


def fit_probe(
    activations: xr.DataArray | Float[np.ndarray, "example layer ..."],
    labels: Sequence[Any] | np.ndarray,
    groups: Groups | None = None,
    *,
    folds: int = FOLDS,
    penalty: float = 1.0,
    seed: int = 0,
    progress: bool | None = None,
) -> Probe:
    """Fits a linear probe to each layer, and scores it on examples that it was not fitted to.

    The probe is scikit-learn's logistic regression on standardised features. Its accuracy stands beside that of the
    same probe on shuffled labels, and that of always naming the commonest label.

    Args:
        activations: A result of `jp.collect`, or any array `[example, layer, ...]`.
        labels: Each example's class. There can be 2 to 100 classes.
        groups: A name for each example, such as its picture's. No group is split between fitting and scoring. By
            default each example is its own, and tokens collected from one prompt are one group.
        folds: The number of parts for cross-validation. Each label needs examples in so many groups.
        penalty: The strength of the L2 penalty, which is one over scikit-learn's `C`.
        seed: The seed of the folds, the shuffling and the intervals.
        progress: Whether to show a progress bar. By default, it is shown only on a terminal.

    Returns:
        The probes and their scores.

    Example:
        ```python
        prompts = [processor(f"Is it {side}? {n}") for n in range(6) for side in ("left", "right")]
        activations = jp.collect(model, params, prompts, "resid_post", at="last")
        probe = jp.fit_probe(activations, ["left", "right"] * 6, groups=np.arange(12) // 2)
        print(probe.scores.accuracy.to_pandas())
        steered = model.apply(params, prompt, probe.direction(model, "left").edit(prompt))
        ```
    """
    values = np.asarray(activations)
    if values.ndim < 3 or not values.size or len(values) != len(labels) or not np.isfinite(values).all():
        raise InputError(
            f"A probe takes finite activations [example, layer, feature] and a label for each example, not shape "
            f"{values.shape} and {len(labels)} labels."
        )
    values, coords = values.reshape(*values.shape[:2], -1), getattr(activations, "coords", {})
    if getattr(activations, "dims", ("", "layer"))[1] != "layer":
        raise InputError("The second dimension must be `layer`. To probe another, give the array's `.values`.")
    layers = np.asarray(coords.get("layer", range(values.shape[1])))
    groups = np.asarray(coords.get("example", range(len(values))) if groups is None else groups)
    fold_of = assign_folds(labels, groups, folds, seed)
    check_penalty(penalty)
    classes, truth = np.unique(np.asarray(labels), return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(truth)

    correct = np.zeros((len(values), len(_PREDICTORS), len(layers)))
    correct[:, 2] = (truth == np.bincount(truth).argmax())[:, None]
    vectors = np.zeros((folds + 1, len(layers), len(classes), values.shape[2]), np.float32)
    with progress_bar("Fitting probes", progress) as advance:
        for done, (row, fold) in enumerate(np.ndindex(len(layers), folds + 1), 1):
            held = fold_of == fold  # none in the last round
            scaler = StandardScaler().fit(values[~held, row])
            x = scaler.transform(values[:, row])
            for place, targets in enumerate((truth, shuffled) if held.any() else (truth,)):
                if len(set(targets[~held])) < 2:  # shuffling has put a rare label all in one fold
                    correct[held, place, row] = targets[held] == targets[~held][0]
                    continue
                # Weights set the penalty in every version, whereas scikit-learn 1.10 replaces `C` with `alpha`.
                weights = np.full((~held).sum(), 1 / penalty)
                fitted = LogisticRegression(max_iter=1000).fit(x[~held], targets[~held], sample_weight=weights)
                if held.any():
                    correct[held, place, row] = fitted.predict(x[held]) == targets[held]
                if place == 0:
                    vectors[fold, row] = _towards(fitted.coef_ / scaler.scale_, values[~held, row], truth[~held])
            advance(done, len(layers) * (folds + 1))

    table, dims = correct.reshape(len(values), -1), ("predictor", "layer")
    mean, low, high = pooled_mean(table, np.ones_like(table), groups, seed, RATE).reshape(3, *correct.shape[1:])
    about = {"long_name": "held-out accuracy", "signed": False}
    scores = xr.Dataset(
        {"accuracy": (dims, mean, about), "accuracy_low": (dims, low), "accuracy_high": (dims, high)},
        {"predictor": list(_PREDICTORS), "layer": layers},
        {"notes": caveats(len(set(groups.tolist())))},
    )
    attrs = dict(getattr(activations, "attrs", {}))
    final = xr.DataArray(vectors[-1], {"layer": layers, "label": classes}, ("layer", "label", "feature"), attrs=attrs)
    return Probe(scores, final, vectors[:-1], fold_of)


def assign_folds(
    labels: Sequence[Any] | np.ndarray, groups: Groups, folds: int, seed: int
) -> Int[np.ndarray, " example"]:
    """Each example's fold. It refuses labels that cannot be cross-validated."""
    if np.ndim(labels) != 1 or np.shape(groups) != np.shape(labels):
        raise InputError(
            f"Give one label and one group for each example, not {np.shape(labels)} and {np.shape(groups)}."
        )
    if any(label is None or label != label for label in labels):
        raise InputError("Some labels are missing. Leave their examples out.")
    if not isinstance(folds, int | np.integer) or folds < 2:
        raise InputError(f"`folds` is {folds!r}. Give a whole number, 2 or more.")
    classes, truth = np.unique(np.asarray(labels), return_inverse=True)
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise InputError(f"A probe tells 2 to {MOST_CLASSES} classes apart, and these labels have {len(classes):,}.")
    for number, label in enumerate(classes.tolist()):
        if (count := len(set(np.asarray(groups)[truth == number].tolist()))) < folds:
            raise InputError(
                f"The label {label!r} occurs in only {count} of the groups, and each of the {folds} folds needs one. "
                "Give more examples, or fewer folds."
            )
    fold_of = np.zeros(len(truth), int)
    for fold, (fitting, held) in enumerate(
        StratifiedGroupKFold(folds, shuffle=True, random_state=seed).split(truth, truth, groups)
    ):
        if len(set(truth[fitting])) < len(classes):
            raise InputError("One fold holds every example of some label. Give more groups, or another seed.")
        fold_of[held] = fold
    return fold_of


def check_penalty(penalty: float) -> None:
    if not 0 < penalty < np.inf:
        raise InputError(f"`penalty` is {penalty}. Give a number above 0.")


def check_direction_site(site: str) -> None:
    if site not in DIRECTION_SITES:
        raise InputError(
            f"A direction lies at one of {', '.join(DIRECTION_SITES)}, and this probe reads {site}. "
            "In Python, jp.affine can add its `vectors` there."
        )


def _towards(
    weights: Float[np.ndarray, "#label feature"],
    x: Float[np.ndarray, "example feature"],
    truth: Int[np.ndarray, " example"],
) -> Float[np.ndarray, "label feature"]:
    normals = np.concatenate([-weights, weights]) if len(weights) == 1 else weights
    gaps = np.stack([x[truth == label].mean(0) - x[truth != label].mean(0) for label in range(len(normals))])
    squares = np.sum(normals**2, -1, keepdims=True)
    return normals * np.sum(normals * gaps, -1, keepdims=True) / np.where(squares > 0, squares, 1)
