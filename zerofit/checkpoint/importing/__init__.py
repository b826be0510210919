"""Converts a checkpoint that DeepSpeed saved. It needs neither DeepSpeed nor the model's code.

- The **source** is one tag's folder. Its **model files** hold the module's state, the counters and `client_state`.
  Each rank's **optimizer file** holds that rank's partitions.
- A **flat** is a run of parameters that DeepSpeed's optimizer steps as one tensor: a parameter group, or at stage 3 a
  sub-group. A **partition** is one rank's share of a flat.

`conversion` tells the story. `resuming` is the part that runs in a load.
"""
