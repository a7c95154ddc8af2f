"""The kinds of image that models can see."""

import re

from agent_service.model.images import MAX_IMAGE_BYTES

__all__ = ["MAX_IMAGE_BYTES", "image_type"]

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF[\x00-\xff]{4}WEBP",
}


def image_type(data: bytes) -> str:
    """Empty if the bytes are no image."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), "")
