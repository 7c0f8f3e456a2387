"""Which patches make each step's batch."""
