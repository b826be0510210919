"""The memory behind a unit: sharded arrays, flat buffers, accumulators, pools, tiers and the swap file."""
