"""Images as parts of a chat message."""

import base64
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""Rows and columns, with no third axis or one of 1, 3 or 4 channels."""

_FORMAT_BY_SIGNATURE = {b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOUR_TYPE_BY_CHANNELS = {1: 0, 3: 2, 4: 6}  # grey, RGB, RGBA
_PNG_BIT_DEPTH = 8
_PNG_NO_FILTER = b"\0"


def image_part(image: bytes) -> dict[str, Any]:
    """An encoded image as one part of a message's content."""
    url = f"data:{media_type_of(image)};base64,{base64.b64encode(image).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def media_type_of(image: bytes) -> str:
    for signature, name in _FORMAT_BY_SIGNATURE.items():
        if image.startswith(signature):
            return f"image/{name}"
    return "image/png"


def to_png(pixels: Pixels) -> bytes:
    """Written here, since it is too little to take on an imaging library for."""
    height, width = pixels.shape[:2]
    channels = pixels.size // (height * width)
    colour_type = _PNG_COLOUR_TYPE_BY_CHANNELS[channels]
    # The zeros choose the standard compression, the standard filters and no interlacing.
    header = struct.pack(">IIBBBBB", width, height, _PNG_BIT_DEPTH, colour_type, 0, 0, 0)
    scanlines = b"".join(_PNG_NO_FILTER + row.tobytes() for row in pixels)
    parts = [
        _PNG_SIGNATURE,
        _png_chunk(b"IHDR", header),
        _png_chunk(b"IDAT", zlib.compress(scanlines)),
        _png_chunk(b"IEND", b""),
    ]
    return b"".join(parts)


def _png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    body = chunk_type + data
    length = struct.pack(">I", len(data))
    checksum = struct.pack(">I", zlib.crc32(body))
    return length + body + checksum
