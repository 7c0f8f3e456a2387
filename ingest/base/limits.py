"""Bounds on what a source may ask of us. They lie well above real use, and a source past one is refused at once."""

MAX_SIDE = 1024
"""Pixels along a patch's edge."""

MAX_PHOTO_PIXELS, MAX_PHOTO_SIDE = 120_000_000, 32_000
"""OpenCV addresses a side with 15 bits."""

DETECTED_SIDE, KEYPOINTS = 1600, 4096
"""Unless flags say otherwise, keypoints are found in a copy of a photo that is no larger, and so many are described."""

MAX_NESTING = 32
"""Levels of groups, structs, Dicts or folders."""

MAX_DECODED_BYTES = 256 * 2**20
"""Bytes that one indivisible item may decode to: an image, a tar member, a table's cell."""

MAX_ROWS = 2**31 - 1
"""Patches in a corpus."""

MAX_LABEL_CHARACTERS = 4096
