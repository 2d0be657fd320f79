"""Sets of token positions."""

from __future__ import annotations

from collections.abc import Callable
from operator import and_, or_
from typing import Any, ClassVar, Self

import numpy as np
from flax import struct
from jaxtyping import Bool, Int

from jaxprobe.errors import InputError
from jaxprobe.util.arrays import AnyArray, is_known, is_traced
from jaxprobe.util.display import as_text, display, tokens_html
from jaxprobe.util.text import brief, counted, name_of, ranges, short_repr


class Group(struct.PyTreeNode):
    """A set of a prompt's tokens, which says where to edit or to capture.

    Groups come from a prompt, as in `prompt.image` or `prompt.span("cat")`, and hold only for that prompt. They combine
    with `|`, `&` and `~`. A group that would be empty raises `jp.InputError`.

    Example:
        ```python
        words = prompt.text & ~prompt.last
        print([prompt.pieces[position] for position in words.positions])
        ```
    """

    mask: Bool[AnyArray, "*batch token"]
    generated: Bool[AnyArray, "*batch"]  # whether tokens that generation appends belong to it
    real: Bool[AnyArray, "*batch token"]  # all but padding, which `~` must not select
    # These are set on the host alone: see `with_patches`.
    _find_patches: ClassVar[Any] = None
    _find_pieces: ClassVar[Any] = None

    @property
    def positions(self) -> Int[np.ndarray, "*batch slot"]:
        """The positions of the group's tokens, in order. In a batch, shorter rows are filled with -1."""
        if is_traced(self):
            raise InputError("A group's size must be known before tracing. Build captures outside jit and vmap.")
        mask = np.asarray(self.mask)
        order = np.argsort(~mask, axis=-1, kind="stable")[..., : mask.sum(-1).max()]
        if order.shape == mask.shape:  # an edit reads values of the full length by position, so captures must agree
            order = np.broadcast_to(np.arange(mask.shape[-1]), mask.shape)
        return np.where(np.take_along_axis(mask, order, -1), order, -1).astype(np.int32)

    @property
    def patches(self) -> PatchGroup:
        """The same selection among the vision tower's patches, which is what a site of the tower takes from a group.

        A box or a region gives the patches that it overlaps, and other image tokens give those that they are made of.
        Class tokens and patches of nothing but padding are in `all`, and not in `image`.
        """
        return self.any_patches().checked("given")

    def any_patches(self) -> PatchGroup:
        # `patches`, which may be empty.
        if self._find_patches is None:
            raise InputError(
                "A group's patches are not known inside jit or vmap. Take `group.patches` outside, and pass that in."
            )
        return self._find_patches()

    def with_patches(self, find: Callable[[], PatchGroup]) -> Self:
        # As a leaf, the patches would make every picture size compile anew, also for edits of the decoder.
        object.__setattr__(self, "_find_patches", find)
        return self

    def with_pieces(self, find: Callable[[], list[str]] | None) -> Self:
        # The text of a single prompt's tokens, for showing the group.
        object.__setattr__(self, "_find_pieces", find)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_find")}

    def __repr__(self) -> str:
        if not is_known(self.mask) or self.mask.ndim != 1:
            return short_repr(self, mask=self.mask)
        positions, unit = self.positions[self.positions >= 0], "position" if isinstance(self, PatchGroup) else "token"
        text = f"{len(positions):,} of {counted(int(np.sum(self.real)), unit)}"
        if len(positions):
            text += f" at {ranges(positions)}"
        if len(positions) and self._find_pieces is not None:
            pieces = self._find_pieces()
            text += f": {brief(as_text([pieces[position] for position in positions]))}"
        return short_repr(self, text, "and any that are generated" if self.generated else "")

    def _repr_html_(self) -> str | None:
        if self._find_pieces is None or not is_known(self.mask):
            return None
        return display(repr(self), tokens_html(self._find_pieces(), self.positions.tolist()))

    def checked(self, name: str) -> Self:
        if not is_traced(self) and not np.all(np.any(self.mask, -1) | self.generated):
            raise InputError(f"The token group {name} is empty in this prompt. Choose a group that it has.")
        return self

    def __or__(self, other: Group) -> Group:
        """The tokens that are in either group."""
        return self._joined(or_, other)

    def __and__(self, other: Group) -> Group:
        """The tokens that are in both groups."""
        return self._joined(and_, other).checked("made with &")

    def __invert__(self) -> Group:
        """The tokens that are not in the group. Padding is never selected."""
        return self._inverted().checked("made with ~")

    def _inverted(self) -> Self:
        inverted = self.replace(mask=~self.mask & self.real, generated=~self.generated).with_pieces(self._find_pieces)
        return inverted.with_patches(lambda: self.any_patches()._inverted())

    def _joined(self, join: Callable[[Any, Any], Any], other: Group) -> Any:
        if type(self) is not type(other):  # patches are the finer of the two
            return self.any_patches()._joined(join, other.any_patches())
        if self.real.shape != other.real.shape or not (is_traced(self, other) or np.array_equal(self.real, other.real)):
            raise InputError("These token groups come from different prompts. Combine groups of one prompt.")
        joined = self.replace(mask=join(self.mask, other.mask), generated=join(self.generated, other.generated))
        return joined.with_pieces(self._find_pieces).with_patches(
            lambda: self.any_patches()._joined(join, other.any_patches())
        )


class PatchGroup(Group, repr=False):
    """A set of the vision tower's positions. They count through all pictures and their tiles."""

    def any_patches(self) -> PatchGroup:
        return self

    def checked(self, name: str) -> Self:
        if not is_traced(self) and not np.all(np.any(self.mask, -1)):
            raise InputError(f"The group {name} holds no patch. For the vision tower, choose part of a picture.")
        return self


class Named(struct.PyTreeNode):
    """A group's name, or a function that makes it, until it meets a prompt."""

    selector: str | Callable[[Any], Group] = struct.field(pytree_node=False)

    def __repr__(self) -> str:
        return repr(self.selector) if isinstance(self.selector, str) else name_of(self.selector)


Where = Group | str | Callable[[Any], Group]


def is_group(node: object) -> bool:
    return isinstance(node, Group | Named)


def as_group(value: object, argument: str, of_patches: bool) -> Group | Named | None:
    """For a site of the vision tower if `of_patches`, and otherwise for one that runs over the prompt's tokens."""
    if value is None:
        return None
    if isinstance(value, str) or callable(value):
        return Named(value)
    if not isinstance(value, Group):
        raise InputError(f"`{argument}` takes a token group such as prompt.text or 'last', not {value!r}.")
    if isinstance(value, PatchGroup) and not of_patches:
        raise InputError("A group of patches goes with a site such as vision_z. Here, give a group of tokens.")
    return value.patches if of_patches else value


def group_summary(group: Any) -> str:
    """For the repr of what holds a group: its name, or its size."""
    if not isinstance(group, Group):
        return "" if group is None else brief(group)
    if not is_known(group.mask) or group.mask.ndim != 1:
        return brief(group.mask)
    size = counted(int(np.sum(group.mask)), "position" if isinstance(group, PatchGroup) else "token")
    return size + " and the generated ones" * bool(group.generated)
