"""A module for each command, with its arguments. None imports torch until it runs."""
