"""The networks: ours, made of a body and a head, and a user's own."""
