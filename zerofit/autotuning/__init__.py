"""`zerofit autotune`. docs/autotuning.md explains the models and the search.

The vocabulary:

- A **sharding** is a mesh and a stage, with its tiers and prefetch. A **candidate** adds how a pass runs: the batch
  sizes, recomputation, tiling and compiling. A **variant** is a pass under one mesh and tiling, on fake tensors.
- A **trial** is one launch of the user's script with a candidate. The **base** is the user's own config.
- The **probe** runs inside a trial's workers and reports its **findings**. The **survey** is what the engine's plan
  says of each sharding. A **profile** is a trial that also measures what the two models need.

Only `worker` and `tracing` load torch.
"""
