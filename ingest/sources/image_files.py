"""Which files are images, by their names or their first bytes. No image library is loaded to tell."""

import re

FORMATS = "JPEG, PNG, TIFF, WebP, AVIF, BMP or PGM"
SUFFIXES = tuple(f".{kind}" for kind in "png jpg jpeg jpe jfif mpo tif tiff webp avif bmp pgm ppm pnm".split())  # noqa: SIM905
SIGNATURE_BYTES = 16

_SIGNATURES = {
    "PNG": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "JPEG": re.compile(rb"\xff\xd8\xff"),
    "TIFF": re.compile(rb"II[*+]\0|MM\0[*+]"),
    "WEBP": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "AVIF": re.compile(rb"....ftypavi[fs]", re.DOTALL),
    "BMP": re.compile(rb"BM....\0\0\0\0", re.DOTALL),
    "PPM": re.compile(rb"P[1-6]\s+[#\d]"),
}


def image_format(head: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(head)), None)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)
