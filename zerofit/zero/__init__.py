"""ZeRO stages 0 to 3 as one mechanism. docs/architecture.md follows one weight through one step.

The vocabulary:

- A **unit** is a set of parameters that are gathered and reduced together, usually one transformer block. The
  **root** unit holds whatever belongs to no block, and whatever several blocks share.
- A **flat** is one buffer with all of a unit's parameters of one dtype and trainability. Its **layout** cuts it
  into one equal **shard** for each rank. The part of a parameter in a shard is a **fragment**.
- The **policy** says which kinds of state a rank keeps **whole** and which as a shard.
- The **master** weights are what the optimizer updates: fp32 behind 16-bit compute weights, else those themselves.
- The **plan** lists the units, flats and pools, and so the bytes, before anything is allocated.
"""
