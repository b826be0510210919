"""Pipeline parallelism. Each **stage**, a group of ranks, has some consecutive blocks, and ZeRO shards them among its
ranks. Under the interleaved schedule it has several such runs; each run is a **virtual stage**. A **cut** lies between
two of them.

The model is neither traced nor rewritten. Every stage runs the user's `loss_fn`, and so makes its own masks and
positions. The blocks before its own are **passed over**, and it stops at the first that comes after. Only the output of
the block before a cut **crosses** it. All else that earlier stages made is **absent**: it has a shape and no values.

    plan.py              the cuts, and which stages have each weight
    uses.py              where the weights outside the blocks are used
    schedule.py          what each stage does in a step, in order
    stage_pass.py        one run of `loss_fn`, on one virtual stage
    crossing.py          a block's output, as a message
    channel.py           sends those
    absent.py            stands for what earlier stages have
    later.py             stands for what later stages will make
    side_effects.py      notices what leaves a block in another way
    outer_buffers.py     keeps batch statistics outside the blocks from being updated twice
    seeds.py             has all stages draw the same random numbers outside the blocks
    weight_gradients.py  puts off a part of backward, for the zero-bubble schedule

engine/step/pipelined.py runs the schedule.
"""
