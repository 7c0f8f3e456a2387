"""`patchmill bench`: what a user runs to judge a machine, and what reproduces the manual's figures."""
