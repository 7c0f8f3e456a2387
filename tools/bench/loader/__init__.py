"""`bench loader`: the stores and decoders, beside stock readers."""
