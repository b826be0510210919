"""Checkpoints and export. docs/checkpoint-format.md specifies what is on disk.

- A **checkpoint** is a folder, named by its **tag**, with one **shard** file for each rank and a **manifest**.
- A **piece** is a range of one tensor's elements in one shard. The format knows nothing of stages or units.
- Each save has a **serial**, which is in the names of its files. Its **claim** tells other jobs that it is under way.
- A rank's **record** is all its state that is not sharded: counters, random state, the user's own.
"""
