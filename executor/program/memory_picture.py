"""A memory plan as SVG: steps across, offsets up."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from treadle.graph import quote

from .placement import Placement

_LEFT, _TOP, _WIDTH, _HEIGHT = 80, 40, 800, 360
_COLOURS = ("#8ecae6", "#ffb703", "#a7c957", "#f4a3a8", "#cdb4db", "#f9c78b")


def in_units(count: float) -> str:
    """Return a number of bytes for people."""
    from tqdm import tqdm

    return f"{count:.0f} B" if count < 1000 else tqdm.format_sizeof(count, "iB", 1024)


def draw_plan(title: str, pieces: Sequence[Placement], arena_bytes: int, lower_bound_bytes: int) -> str:
    """Return the picture's text."""
    box = f"0 0 {_LEFT + _WIDTH + 20} {_TOP + _HEIGHT + 45}"
    style = "font: 12px sans-serif; background: white"
    root = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=box, style=style)
    steps = max((piece.last + 1 for piece in pieces), default=1)
    across, up, bottom = _WIDTH / steps, _HEIGHT / max(arena_bytes, 1), _TOP + _HEIGHT

    def add(tag: str, text: str | None = None, parent: Element = root, **attrs: str | float) -> Element:
        written = {
            k.replace("_", "-"): f"{v:.2f}" if isinstance(v, float) else str(v) for k, v in attrs.items()
        }
        element = SubElement(parent, tag, written)
        element.text = text
        return element

    add("rect", width="100%", height="100%", fill="white")
    add("text", title, x=_LEFT, y=24, font_weight="bold")
    for number, piece in enumerate(pieces):
        x, y = _LEFT + piece.first * across, bottom - (piece.offset + piece.size) * up
        width, height, name = (piece.last + 1 - piece.first) * across, piece.size * up, quote(piece.name)
        colour = _COLOURS[number % len(_COLOURS)]
        shape = add(
            "rect", x=x, y=y, width=width, height=height, fill=colour, stroke="#444", stroke_width=0.4
        )
        add("title", f"{name}: {piece.size:,} bytes at {piece.offset:,}", shape)
        if width > 7 * len(name) and height > 14:
            add("text", name, x=x + width / 2, y=y + height / 2 + 4, text_anchor="middle")
    bound = bottom - lower_bound_bytes * up
    add("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=bound, y2=bound, stroke="#c1121f", stroke_dasharray="6 4")
    add("text", "lower bound", x=_LEFT + _WIDTH, y=bound - 5, fill="#c1121f", text_anchor="end")
    add("path", d=f"M{_LEFT} {_TOP}V{bottom}H{_LEFT + _WIDTH}", fill="none", stroke="black")
    for quarter in range(5):
        offset = arena_bytes * quarter / 4
        add("text", in_units(offset), x=_LEFT - 6, y=bottom - offset * up + 4, text_anchor="end")
    for step in range(0, steps, -(-steps // 12)):
        add("text", str(step), x=_LEFT + (step + 0.5) * across, y=bottom + 16, text_anchor="middle")
    add("text", "step", x=_LEFT + _WIDTH / 2, y=bottom + 36, text_anchor="middle")
    return tostring(root, encoding="unicode")
