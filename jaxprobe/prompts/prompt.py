"""The prompt: arrays for the network, and its text, pictures and token groups for people."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image

from jaxprobe.errors import InputError, unknown
from jaxprobe.interventions.groups import Group, PatchGroup
from jaxprobe.interventions.sites import TowerName, in_tower
from jaxprobe.nn.inputs import PADDING, Inputs, Tokens
from jaxprobe.prompts import labelled
from jaxprobe.prompts.chat import Chat, Range
from jaxprobe.prompts.geometry import Box, CroppedWarning, Geometry, ImageLayout, View
from jaxprobe.util.arrays import AnyArray, is_known, namespace, pad_to
from jaxprobe.util.display import display, picture_html, table_html, tokens_html
from jaxprobe.util.notes import note
from jaxprobe.util.text import brief, counted, short_repr

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Letters and digits of scripts that put spaces between words: all below the Thai block.
_WORD = r"[^\W_\u0e00-\U0010ffff]"


@dataclass(frozen=True, eq=False)
class PlacedImage:
    picture: Image.Image
    layout: ImageLayout
    digest: str  # of the picture's pixels
    positions: Int[np.ndarray, " token"]

    @property
    def key(self) -> tuple[str, bytes]:
        """Equal for one picture laid out one way, whose features can then be shared."""
        return self.digest, self.layout.geometry.rectangles.tobytes()


@dataclass(frozen=True, eq=False)
class Notes:
    chat: Chat
    text: str  # the formatted prompt, and the response if there is one
    offsets: Int[np.ndarray, "token 2"]  # into `text`
    written: tuple[Range, ...]
    images: tuple[PlacedImage, ...]
    answers: tuple[str, ...]
    labels: Mapping[str, Bool[np.ndarray, " step"]]  # over the response's tokens
    extra: Mapping[str, Any]
    is_response: bool = False  # whether `answers` holds one whole response

    @property
    def question(self) -> str:
        """All that the user wrote, without the template and any response."""
        return " ".join(self.text[start:end] for start, end in self.written[: -1 if self.is_response else None])

    def placed(self, image: int | None) -> PlacedImage:
        count = len(self.images)
        if count == 0:
            raise InputError("This prompt has no image.")
        if image is None and count > 1:
            raise InputError(f"This prompt has {count} images. Say which with image=0 to image={count - 1}.")
        if not 0 <= (image or 0) < count:
            raise InputError(f"There is no image {image}: this prompt has {count}, numbered from 0.")
        return self.images[image or 0]

    def find(self, phrase: str, occurrence: int | None) -> Bool[np.ndarray, " token"]:
        """The tokens of a phrase, as whole words: in the messages or, failing that, in the template."""
        if not phrase.strip():
            raise InputError("A span needs some text.")
        pattern = whole_words(phrase)
        found = [
            (start + match.start(), start + match.end())
            for start, end in self.written
            for match in pattern.finditer(self.text[start:end])
        ] or [match.span() for match in pattern.finditer(self.text)]
        if not found:
            raise InputError(f"The prompt does not contain {phrase!r}. Spans match whole words, in the same case.")
        if occurrence is None and len(found) > 1:
            raise InputError(f"{phrase!r} occurs {len(found)} times. Choose an occurrence, 0 to {len(found) - 1}.")
        if not -len(found) <= (occurrence or 0) < len(found):
            raise InputError(f"There is no occurrence {occurrence} of {phrase!r}: it occurs {len(found)} times.")
        return overlapping(self.offsets, found[occurrence or 0])


def whole_words(phrase: str) -> re.Pattern[str]:
    before = f"(?<!{_WORD})" if re.match(_WORD, phrase[:1]) else ""
    after = f"(?!{_WORD})" if re.match(_WORD, phrase[-1:]) else ""
    return re.compile(before + re.escape(phrase) + after)


def overlapping(offsets: Int[np.ndarray, "token 2"], characters: Range) -> Bool[np.ndarray, " token"]:
    return (offsets[:, 0] < characters[1]) & (offsets[:, 1] > characters[0])


_NEGLIGIBLE = 1e-3  # of a target's area


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Prompt:
    """A tokenised question with its pictures and answers. A `Processor` makes one.

    Its token groups, such as `image`, `last` and `span("cat")`, say where to edit and to capture. It is padded to one
    of a few lengths, and each length compiles once.

    As a pytree, a prompt is only its arrays, so its text and geometry are not available inside `jit`. Make spans, boxes
    and captures outside, and pass them in.

    Example:
        ```python
        print([prompt.pieces[position] for position in prompt.text.positions])
        ```
    """

    inputs: Inputs
    host: tuple[Notes, ...] | None = None  # one for each row

    def tree_flatten(self) -> tuple[tuple[Inputs], None]:
        return (self.inputs,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Inputs]) -> Self:
        return cls(*children)

    def __repr__(self) -> str:
        if self.host is None or not is_known(self.tokens.ids):
            return short_repr(self, tokens=self.tokens.ids)
        if self.is_batch:
            return short_repr(self, f"{counted(len(self.host), 'prompt')}, padded to {self.tokens.length} tokens")
        notes, inputs = self.notes, self.inputs
        size = counted(len(self.pieces), "token")
        if notes.images:
            size += f", {np.sum(self.tokens.image_slot >= 0):,} of them for {counted(len(notes.images), 'picture')}"
        stage = "prefilled" if inputs.prefix is not None else "encoded" if inputs.features is not None else ""
        scored = {"response": notes.answers[0]} if notes.is_response else {"answers": list(notes.answers) or None}
        return short_repr(self, brief(notes.question), size, stage, **scored)

    def _repr_html_(self) -> str | None:
        if self.host is None or not is_known(self.tokens.ids):
            return None
        if self.is_batch:
            rows = [(row, own.question, len(own.images), ", ".join(own.answers)) for row, own in enumerate(self.host)]
            return display(repr(self), table_html(("Row", "Question", "Pictures", "Answers"), rows))
        notes, pieces = self.notes, self.asked_pieces
        answers = table_html(["Response" if notes.is_response else "Answers"], [[own] for own in notes.answers])
        pictures = (picture_html(placed.picture) for placed in notes.images)
        return display(f"Prompt of {counted(len(pieces), 'token')}", tokens_html(pieces), *pictures, answers)

    @property
    def tokens(self) -> Tokens:
        return self.inputs.tokens

    @property
    def is_batch(self) -> bool:
        return self.tokens.ids.ndim == 2

    @property
    def rows(self) -> tuple[Notes, ...]:
        if self.host is None:
            raise InputError("A prompt's text and geometry do not pass through jit or tree_map. Select tokens before.")
        return self.host

    @property
    def notes(self) -> Notes:
        if self.is_batch:
            raise InputError("This needs a single prompt, not a batch.")
        return self.rows[0]

    @property
    def extra(self) -> Mapping[str, Any]:
        """What was given to the processor as `extra`, such as a data file's other columns."""
        return self.notes.extra

    @property
    def pieces(self) -> list[str]:
        """The text of the token at each position, without the padding."""
        ids = np.asarray(self.tokens.ids)[np.asarray(self.tokens.branch) != PADDING]
        return self.notes.chat.tokenizer.batch_decode(ids[:, None].tolist())

    @property
    def asked_pieces(self) -> list[str]:
        # `pieces` without the answers' tokens.
        return self.pieces[: int(self.inputs.scoring.reads[0]) + 1]

    @property
    def all(self) -> Group:
        """Every token, including those of the answers and those that are generated."""
        group = self._group(self.tokens.branch != PADDING, "all", generated=True)
        return group.with_patches(lambda: self._patches(lambda *_: True))

    @property
    def image(self) -> Group:
        """The tokens that hold image features."""
        group = self._group(self.tokens.image_slot >= 0, "image")
        return group.with_patches(lambda: self._patches(lambda _, placed: placed.layout.patch_geometry.in_view("all")))

    @property
    def text(self) -> Group:
        """Every token after the last image token, including the reply. Without an image, it is every token."""
        images_ahead = (self.tokens.image_slot >= 0)[..., ::-1].cumsum(-1)[..., ::-1]
        return self._group((images_ahead == 0) & (self.tokens.branch != PADDING), "text", generated=True)

    @property
    def last(self) -> Group:
        """The last token of the prompt, which predicts the first token of the reply."""
        return self._group(self.inputs.scoring.reads[..., :1] == np.arange(self.tokens.length), "last")

    @property
    def reply(self) -> Group:
        """The tokens that follow the prompt: teacher-forced answer tokens, or generated ones.

        An answer's last token is never fed to the model, so an answer of one token has none.
        """
        return self._group(self.tokens.branch > 0, "reply", generated=True)

    def position(self, *indices: int | Sequence[int] | np.ndarray) -> Group:
        """Selects tokens by their positions.

        Args:
            *indices: The positions, counted from 0 as in `pieces`, one by one or in a list.

        Returns:
            The group of those tokens.

        Example:
            ```python
            print(prompt.position(0, 1).positions)
            ```
        """
        return self._group(_at_indices(self.all, indices, "Positions"), "position()")

    def patch(self, *indices: int | Sequence[int] | np.ndarray) -> Group:
        """Selects positions of the vision tower, for the sites whose names begin with `vision_`.

        Args:
            *indices: The positions, one by one or in a list. They count from 0 through all pictures and their tiles.
                Each tile has its class token, if the tower has one, and then its patches.

        Returns:
            The group of those positions.

        Example:
            ```python
            print(model.apply(params, prompt, capture=jp.Capture(vision_z=prompt.patch(0, 5))).vision_z.shape)
            ```
        """
        every = self.all.patches
        return every.replace(mask=_at_indices(every, indices, "Patches")).checked("patch()")

    def span(self, phrase: str, occurrence: int | None = None) -> Group:
        """Selects the tokens of a phrase.

        Args:
            phrase: Whole words, in the same case as in the prompt. They are looked for in the messages, and then in the
                chat template's own text.
            occurrence: Which occurrence to take, from 0, or from -1 at the end. It is needed if there are several.

        Returns:
            The group of the phrase's tokens.

        Example:
            ```python
            print(processor("Is the cat on the sofa?").span("cat").positions)
            ```
        """
        return self.from_rows(lambda notes: notes.find(phrase, occurrence), f"span({phrase!r})")

    def box(self, box: Box, *, image: int | None = None, view: View = "all", cover: float = 0.0) -> Group:
        """Selects the image tokens that overlap a box. If part of it is cropped away, it gives a `CroppedWarning`.

        Args:
            box: The left, top, right and bottom edges, in pixels of the upright picture.
            image: Which picture, counted from 0. It is needed if the prompt has several.
            view: Whether to select among all tokens, or only those of the tiles or of the thumbnail.
            cover: The share of a token's area that must be exceeded. The default takes every token that overlaps.

        Returns:
            The group of those image tokens.

        Example:
            ```python
            print(prompt.box((0, 0, 80, 60)).positions)
            ```
        """
        return self._covered(box, Geometry.box_cover, Geometry.box_cropped, f"The box {tuple(box)}", image, view, cover)

    def region(
        self, mask: Bool[AnyArray, "height width"], *, image: int | None = None, view: View = "all", cover: float = 0.0
    ) -> Group:
        """Selects the image tokens that overlap a mask. If part of it is cropped away, it gives a `CroppedWarning`.

        Args:
            mask: A Boolean array of the picture's size, as `[height, width]`.
            image: Which picture, counted from 0. It is needed if the prompt has several.
            view: Whether to select among all tokens, or only those of the tiles or of the thumbnail.
            cover: The share of a token's area that must be exceeded. The default takes every token that overlaps.

        Returns:
            The group of those image tokens.

        Example:
            ```python
            mask = np.zeros(prompt.geometry().size[::-1], bool)
            mask[:60, :80] = True
            print(prompt.region(mask).positions)
            ```
        """
        pixels = np.asarray(mask, bool)
        return self._covered(pixels, Geometry.mask_cover, Geometry.mask_cropped, "The region", image, view, cover)

    def geometry(self, image: int | None = None, *, tower: TowerName = "decoder") -> Geometry:
        """Gives the place of each image token in its picture.

        Args:
            image: Which picture, counted from 0. It is needed if the prompt has several.
            tower: With `vision`, the places are those of the vision tower's patches.

        Returns:
            The picture's size, and each of its tokens' rectangle and tile.

        Example:
            ```python
            print(prompt.geometry().rectangles)
            ```
        """
        layout = self.notes.placed(image).layout
        return layout.geometry if in_tower("z", tower) == "z" else layout.patch_geometry

    def to_pixels(
        self,
        values: Float[AnyArray, "... position"] | xr.DataArray | xr.Dataset,
        *,
        image: int | None = None,
        view: View = "all",
        size: tuple[int, int] | None = None,
        tower: TowerName = "decoder",
    ) -> Float[np.ndarray, "height width"]:
        """Draws a value for each position, such as a row of attention, as a heatmap over the picture.

        Where tiles and a thumbnail overlap, they add up. The coarser cells are scaled down by their area, so that
        attention mass is kept. For values that do not add up, such as the lens's, choose one `view`. The lens's whole
        dataset is taken from the tiles by default.

        Args:
            values: An array whose last axis runs over the prompt's positions, or a labelled result with a dimension
                `position` or `cell`. Other axes are averaged. A whole dataset stands for its `effect`, or for the
                lens's `top_probability`.
            image: Which picture, counted from 0. It is needed if the prompt has several.
            view: Whether to draw all tokens, or only those of the tiles or of the thumbnail.
            size: The width and height of the result. The default is the picture's.
            tower: With `vision`, a plain array's last axis runs over the vision tower's positions.

        Returns:
            The heatmap, as `[height, width]`. It is NaN where the model saw nothing, or a result has no value.

        Example:
            ```python
            seen = model.apply(params, prompt, capture=jp.Capture(pattern=prompt.last))
            heatmap = prompt.to_pixels(seen.pattern[2, 1])  # layer 2, head 1
            ```
        """
        found = self._token_values(values, image, view, tower)
        is_dataset = hasattr(values, "data_vars")  # one variable is drawn as its plain array is, whatever its name
        return found.geometry.paint(found.values.mean(0), found.view if is_dataset else view, size)

    def show(
        self,
        values: Float[AnyArray, "... position"] | xr.DataArray | xr.Dataset,
        *,
        image: int | None = None,
        view: View = "all",
        tower: TowerName = "decoder",
        ax: Axes | None = None,
    ) -> Figure:
        """Draws attention, effects or the lens's words over the picture.

        The picture turns grey, so that every colour on it is data. Rows that add up to 1 are taken for attention. The
        title then gives their share on the picture, and the colours fade where that share is small.

        Args:
            values: As in `to_pixels`. A plain array's leading axes are averaged. A labelled result gets a panel for
                each layer, or for six evenly spaced ones if it has more. Choose others with `.sel(layer=...)`.
                The lens's values are taken from the tiles, unless `view` is the thumbnail.
                An array of the picture's height and width, such as `jp.attribution_map` returns, is drawn as it is.
            image: Which picture, counted from 0. It is needed if the prompt has several.
            view: Whether to draw all tokens, or only those of the tiles or of the thumbnail.
            tower: With `vision`, a plain array's last axis runs over the vision tower's positions.
            ax: Matplotlib axes to draw one panel in. By default, a new figure is made.

        Returns:
            The matplotlib figure. A notebook shows it, and its `savefig` writes PDF, SVG or PNG.

        Example:
            ```python
            seen = model.apply(params, prompt, capture=jp.Capture(pattern=prompt.last))
            prompt.show(seen.pattern[2, 1]).savefig("attention.pdf")
            prompt.show(jp.logit_lens(model, params, prompt).sel(layer=2)).savefig("lens.pdf")
            ```
        """
        from jaxprobe.reports import pictures  # here, so that making prompts goes without matplotlib

        if "example" in getattr(values, "dims", ()) and "examples" not in getattr(values, "data_vars", ()):
            raise InputError("These values are for several prompts. Select this one's, as with .isel(example=0).")
        picture, shape = self.notes.placed(image).picture, getattr(values, "shape", ())
        is_plain = labelled.labelled_array(values) is None
        if is_plain and shape == picture.size[::-1]:
            return pictures.map_over_picture(picture, np.asarray(values, np.float32), ax)
        found = self._token_values(values, image, view, tower)
        if found.values.size == 0:
            raise InputError("There is nothing to draw: this result is empty.")
        # Attention is known by its sums, and may also run over generated tokens.
        lengths = range(len(self.asked_pieces), self.tokens.length + 1)
        if is_plain and tower == "decoder" and found.share is None and np.shape(values)[-1] not in lengths:
            raise InputError(
                f"Expected a last axis over the prompt's {self.tokens.length} positions, or a map of the picture's "
                f"size {picture.size[::-1]}: {np.shape(values)}."
            )
        return pictures.over_picture(picture, found, ax)

    def _token_values(self, values: Any, image: int | None, view: View, tower: TowerName) -> labelled.TokenValues:
        placed, array = self.notes.placed(image), labelled.labelled_array(values)
        if array is not None and "cell" in array.dims:  # image tokens, also where the tower was patched
            tower = "decoder"
        elif array is not None:
            tower = array.attrs.get("tower", tower)
        geometry, slots = self.geometry(image, tower=tower), np.asarray(self.tokens.image_slot)
        if tower == "vision":
            own = self._patches(lambda _, each: each is placed)
            tokens = labelled.Tokens(geometry, own.positions, len(own.mask), None)
        else:
            tokens = labelled.Tokens(geometry, placed.positions, self.tokens.length, slots)
        return (
            labelled.from_plain(values, tokens, view) if array is None else labelled.from_labelled(array, tokens, view)
        )

    def deciding_step(self, count: int | None = None) -> int:
        # The index of the first token in which the first `count` answers differ; of a lone answer, the first that is
        # not blank. Where one answer begins another, it is the shorter one's length.
        scoring = self.inputs.scoring
        ids = np.where(scoring.mask, scoring.targets, -1)[:count]
        if len(ids) > 1:
            return int((ids != ids[0]).any(0).argmax())
        tokenizer = self.notes.chat.tokenizer if self.host is not None else None
        return next(
            (
                step
                for step, own in enumerate(ids[0])
                if own >= 0 and (not tokenizer or tokenizer.decode([own]).strip())
            ),
            0,
        )

    def label_weights(self, label: str) -> Float[np.ndarray, "*batch step"]:
        # Weights over a response's tokens that average those with this label.
        weights = []
        for notes in self.rows:
            if not notes.labels:
                raise InputError(f"A contrast needs a response with spans labelled {label!r}, and this has none.")
            if label not in notes.labels:
                raise unknown("span label", label, notes.labels)
            chosen = pad_to(notes.labels[label], self.inputs.scoring.mask.shape[-1])
            weights.append((chosen / chosen.sum()).astype(np.float32))
        return np.stack(weights) if self.is_batch else weights[0]

    def _covered(
        self,
        target: Any,
        shares: Callable[[Geometry, Any], np.ndarray],
        cropped: Callable[[Geometry, Any], float],
        name: str,
        image: int | None,
        view: View,
        cover: float,
    ) -> Group:
        losses = []

        def covered(geometry: Geometry) -> Bool[np.ndarray, " token"]:
            return (shares(geometry, target) > min(cover, 1 - 1e-9)) & geometry.in_view(view)

        def patches(row: int, placed: PlacedImage) -> Bool[np.ndarray, " position"] | bool:
            return placed is self.rows[row].placed(image) and covered(placed.layout.patch_geometry)

        def select(notes: Notes) -> Bool[np.ndarray, " token"]:
            placed = notes.placed(image)
            geometry = placed.layout.geometry
            chosen = placed.positions[covered(geometry)]
            if not len(chosen):
                raise InputError(
                    f"{name} covers no image token: it is empty, too small for `cover`, outside the "
                    f"{geometry.size[0]}x{geometry.size[1]} picture, or cropped away (see image_fit)."
                )
            losses.append(cropped(geometry, target))
            return np.isin(np.arange(self.tokens.length), chosen)

        group = self.from_rows(select, name)
        if max(losses) > _NEGLIGIBLE:
            note(
                f"{name} is partly cropped away: the model does not see {max(losses):.1%} of it. "
                "With image_fit 'pad' or 'stretch' it sees the whole picture.",
                "cropped",
                CroppedWarning,
            )
        return group.with_patches(lambda: self._patches(patches))

    def from_rows(self, select: Callable[[Notes], Bool[np.ndarray, " token"]], name: str) -> Group:
        masks = np.stack([pad_to(select(notes), self.tokens.length) for notes in self.rows])
        return self._group(masks if self.is_batch else masks[0], name)

    def _group(self, mask: Bool[AnyArray, "*batch token"], name: str, generated: bool = False) -> Group:
        real = self.tokens.branch != PADDING
        group = Group(mask, namespace(mask).full(mask.shape[:-1], generated), real).checked(name)

        def patches(row: int, placed: PlacedImage) -> Bool[np.ndarray, " position"]:
            return placed.layout.patches_of(np.atleast_2d(mask)[row, placed.positions])

        has_text = self.host is not None and not self.is_batch
        return group.with_patches(lambda: self._patches(patches)).with_pieces(
            (lambda: self.pieces) if has_text else None
        )

    def _patches(self, select: Callable[[int, PlacedImage], Bool[np.ndarray, " position"] | bool]) -> PatchGroup:
        rows = []
        for row, notes in enumerate(self.rows):
            if not notes.images:
                raise InputError("A prompt without an image has no patches. In a batch, each row needs a picture.")
            parts = (np.broadcast_to(select(row, own), own.layout.patch_geometry.views.shape) for own in notes.images)
            rows.append(np.concatenate(list(parts)))
        counts = np.array([len(own) for own in rows])
        masks = np.stack([pad_to(own, counts.max()) for own in rows])
        group = PatchGroup(masks, np.zeros(len(rows), bool), np.arange(counts.max()) < counts[:, None])
        return group if self.is_batch else jax.tree.map(lambda leaf: leaf[0, ...], group)


def _at_indices(every: Group, indices: Sequence[Any], what: str) -> Bool[np.ndarray, "*batch token"]:
    count = int(np.sum(every.positions >= 0, -1).min())
    listed = [each for index in indices for each in np.ravel(index).tolist()]
    if not all(type(index) in (int, float) and index in range(count) for index in listed):
        raise InputError(f"{what} run from 0 to {count - 1} in this prompt, not {str(listed)[:80]}.")
    return np.broadcast_to(np.isin(np.arange(every.mask.shape[-1]), listed), every.mask.shape)


@jax.tree_util.register_pytree_node_class
class Batch(Prompt):
    """Several prompts as one `Prompt` with a leading axis of rows. `jp.batch` makes one.

    Its token groups and its outputs have that axis too, and `jp.generate` returns a list for it. `pieces`, `extra`,
    `geometry`, `to_pixels` and `show` need a single prompt.
    """


AnyPrompt = TypeVar("AnyPrompt", bound=Prompt)  # for functions that return a batch when they are given one
