"""ZeRO stages 0 to 3 as one mechanism. Read unit.py, then model.py; docs/architecture.md follows one weight through
one step. build.py puts the parts together, and the folders hold the detail.

The words:

- A **unit** is a set of parameters that are gathered and reduced together, usually one transformer block. The
  **root** unit holds whatever belongs to no block, and whatever several blocks share.
- A **flat** is one buffer with all of a unit's parameters of one dtype and trainability. Its **layout** cuts it into
  one equal **shard** for each rank of the unit's **group**. A parameter has a **position** in its flat, and its part
  in a shard is a **fragment**.
- **Full** is the opposite of sharded. To **unshard** a unit is to gather its full weights, and to **reshard** it is to
  release them again.
- The **master** weights are what the optimizer updates: fp32 behind 16-bit compute weights, else those themselves.
- A **tier** is where memory lies: on the device, on the host or on disk.
- The **policy** says which kinds of state a rank keeps full and which as a shard, and in which tier.
- The **plan** lists the units, flats and pools, and so the bytes, before anything is allocated.

And for when things happen:

- A **pass** is one forward or one backward.
- The **sequencer** (comm/ordering) starts each gather and reduction on all ranks of a group, in one order. A rank
  **requests** one, and then it is **wanted** there. Ranks that did not want it take part anyway: they **serve**.
- Requests are made inside a **call**: the sequencer's bracket around a pass, which no rank leaves until all are done.
  Outside one, ranks wait for each other at a **rendezvous**, such as the step.
- A unit is **held** while it computes. It is **retained** while it is held or some tensor views its weights, and can
  then not be resharded. While it is not held, its parameters wear a **guard** that notices any use.
"""
