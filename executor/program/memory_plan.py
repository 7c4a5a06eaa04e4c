"""The memory plan, as users see it."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from treadle.graph import quote

from .memory_picture import draw_plan, in_units
from .placement import Placement

_LISTED = 40


@dataclass(frozen=True)
class MemoryPlan:
    """Where a bound graph's intermediates live. Inputs, parameters and outputs are not in the arena.

    Attributes:
        arena_bytes: The size of the one block that holds them all.
        lower_bound_bytes: The largest sum of live bytes at any step, which no placement can beat.
        unshared_bytes: What they would take with no reuse.
        buffers: The pieces of the arena, in the order of their first steps.
        device: The plan of the arena on the GPU, if the graph uses one.
    """

    arena_bytes: int
    lower_bound_bytes: int
    unshared_bytes: int
    buffers: tuple[Placement, ...]
    device: "MemoryPlan | None" = None

    def draw(self, path: str | PathLike[str]) -> None:
        """Write an SVG picture of offset against lifetime."""
        if Path(path).suffix.lower() != ".svg":
            raise ValueError(f"expected a file name that ends in .svg, got {str(path)!r}")
        Path(path).write_text(self._repr_svg_(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        return draw_plan(self.summary, self.buffers, self.arena_bytes, self.lower_bound_bytes)

    @property
    def summary(self) -> str:
        """The three sizes on one line."""
        sizes = map(in_units, (self.arena_bytes, self.lower_bound_bytes, self.unshared_bytes))
        return "arena {}, lower bound {}, without reuse {}".format(*sizes)

    def __str__(self) -> str:
        lines = [self.summary]
        if self.buffers:
            lines.append(f"{'offset':>12} {'bytes':>12} {'steps':>11}  holds")
        for piece in self.buffers[:_LISTED]:
            held = ", ".join(map(quote, piece.names[:4])) + ", ..." * (len(piece.names) > 4)
            lines.append(f"{piece.offset:>12,} {piece.size:>12,} {f'{piece.first}-{piece.last}':>11}  {held}")
        if len(self.buffers) > _LISTED:
            lines.append(f"... and {len(self.buffers) - _LISTED} more")
        if self.device:
            lines.append(f"on the GPU: {self.device}")
        return "\n".join(lines)
