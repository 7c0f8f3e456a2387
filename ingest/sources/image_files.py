"""Which files are images, by their names or their first bytes. No image library is loaded to tell."""

import re

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".pnm")
SIGNATURE_BYTES = 16

_SIGNATURES = {
    "PNG": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "TIFF": re.compile(rb"II[*+]\0|MM\0[*+]"),
    "BMP": re.compile(rb"BM....\0\0\0\0", re.DOTALL),
    "PPM": re.compile(rb"P[1-6]\s+[#\d]"),
}


def image_format(head: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)
