"""A run as a cluster's job: its ranks, its hold on the folder, and its ways of ending."""
