"""Pillow's images, with their pixels as Pillow lays them out. Its own pickle repacks each one."""

from __future__ import annotations

from typing import Any

from PIL import Image

from .._native import SHARED_FROM
from . import MessageWriter
from .placement import Memory

#: For each mode, one that Pillow can lay over our memory, with as many bytes to a pixel.
_MAPPED_AS = {"L": "L", "RGB": "RGBA", "RGBA": "RGBA", "CMYK": "RGBA", "I": "RGBA", "F": "RGBA"}


def reduce_image(image: Image.Image, writer: MessageWriter) -> Any:
    if writer.placement.replaces_original:
        return _reduce_whole(image, writer)
    size = len(_MAPPED_AS.get(image.mode, "")) * image.width * image.height
    # An image that was opened from a file pickles more than its pixels.
    if type(image) is not Image.Image or size < SHARED_FROM or not writer.placement.shares_memory:
        return NotImplemented
    if image.getpalette():
        return NotImplemented
    data = writer.placement.copy(image, size, lambda it: _copy(image, _over(it, image)))
    return _rebuild, (image.mode, image.size, image.info, data)


def _reduce_whole(image: Image.Image, writer: MessageWriter) -> Any:
    """Pillow's own pickle drops the file, all frames but one, and a palette's alpha."""
    if getattr(image, "tile", None) or getattr(image, "is_animated", False):
        raise TypeError(
            "an image that still reads from its file, or has several frames, cannot be cached; "
            'have the dataset decode it, as with image.convert("RGB") or image.copy()'
        )
    is_plain = type(image) is Image.Image and image.palette is None and image.mode in _MAPPED_AS
    has_alpha = image.palette is not None and image.palette.mode == "RGBA"
    if not is_plain and not has_alpha:
        return NotImplemented
    pixels = writer.placement.out_of_band(image.tobytes())
    palette = image.getpalette("RGBA") if has_alpha else None
    return _unpack, (image.mode, image.size, image.info, pixels, palette)


def _unpack(
    mode: str, size: tuple[int, int], info: dict[Any, Any], pixels: Any, palette: list[int] | None
) -> Image.Image:
    """Unlike Pillow's own pickle, it neither copies the pixels first nor clears their memory."""
    image = Image.new(mode, size, None)
    image.frombytes(pixels)
    if palette is not None:
        image.putpalette(palette, "RGBA")
    image.info = info
    return image


def _over(memory: Memory, like: Image.Image) -> Image.Image:
    mode = _MAPPED_AS[like.mode]
    return Image.frombuffer(mode, like.size, memory, "raw", mode, 0, 1)  # type: ignore[arg-type]


def _copy(source: Image.Image, target: Image.Image) -> None:
    """`Image.paste` would convert between their modes, and would not write to our memory."""
    target.im.paste(source.im, (0, 0, *source.size))


def _rebuild(mode: str, size: tuple[int, int], info: dict[Any, Any], data: Memory) -> Image.Image:
    image = Image.new(mode, size, None)
    _copy(_over(data, image), image)
    image.info = info
    return image
