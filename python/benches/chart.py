"""The rows in which a class of ours takes the place of a standard one, as a bar chart."""

from html import escape

#: By a row's title and its peer.
LABELS = {
    ("DataLoader, 32x3x224x224 floats", "stock"): "DataLoader, ready images",
    ("DataLoader, 32x512 floats", "stock"): "DataLoader, small batches",
    ("DataLoader, decoding JPEGs", "stock"): "DataLoader, decoding JPEGs",
    ("Small jobs", "multiprocessing.Queue"): "Queue, small jobs",
    ("19 MB NumPy arrays", "multiprocessing.Queue"): "Queue, 19 MB arrays",
    ("19 MB torch tensors", "torch.multiprocessing.Queue"): "Queue, 19 MB tensors",
    ("Pools: tiny jobs through `submit`", "ProcessPoolExecutor"): "Executor, submit",
    ("Pools: tiny jobs through `map`", "ProcessPoolExecutor"): "Executor, map",
}
#: In pixels: the room for the labels, for the longest bar, and for the figure after it.
LEFT, BAR, RIGHT = 210, 360, 260


def draw(bars: dict[str, tuple[float, str]]) -> str:
    """For each label, our speed as a multiple of a peer's, and that peer."""
    scale = BAR / max(ratio for ratio, _ in bars.values())
    lines = [
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{LEFT + BAR + RIGHT}' "
        f"height='{50 + 40 * len(bars)}' font-family='sans-serif' font-size='13'>",
        "<rect width='100%' height='100%' fill='white'/>",
        "<text x='12' y='24' font-size='15' font-weight='bold'>"
        "Speed as a multiple of the standard class's (longer is faster)</text>",
    ]
    for index, (label, (ratio, peer)) in enumerate(bars.items()):
        top = 42 + 40 * index
        lines.append(f"<text x='{LEFT - 10}' y='{top + 20}' text-anchor='end'>{label}</text>")
        for y, length, colour, text in (
            (top, ratio * scale, "#1f6feb", f"{ratio:.3g}x"),
            (top + 16, scale, "#adb5bd", escape(peer)),
        ):
            lines.append(
                f"<rect x='{LEFT}' y='{y}' width='{length:.1f}' height='14' fill='{colour}'/>"
                f"<text x='{LEFT + length + 6:.1f}' y='{y + 11}' font-size='12'>{text}</text>"
            )
    return "\n".join([*lines, "</svg>\n"])
