"""Bounds on what a source may ask of us. They lie well above real use, and a source past one is refused at once."""

MAX_SIDE = 1024
"""Pixels along a patch's edge."""

MAX_NESTING = 32
"""Levels of groups, structs, Dicts or folders."""

MAX_DECODED_BYTES = 256 * 2**20
"""Bytes that one indivisible item may decode to: an image, a tar member, a table's cell."""

MAX_ROWS = 2**31 - 1
"""Patches in a corpus."""

MAX_LABEL_CHARACTERS = 4096
