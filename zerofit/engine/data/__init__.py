"""Each rank's batches, and where a loader stands."""
