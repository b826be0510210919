"""Expert parallelism. Each rank of a group has some of each layer's experts, as parts of their stacked weights that
ZeRO then shards. Tokens travel to the ranks of the experts that they chose, and their results travel back.

A **row** is a token on its way to one rank, where it may have chosen several experts. A **pair** is a row and one of
those. A rank **serves** when it runs its experts for the others while it does not need that layer itself.

    plan.py        which modules, and how their weights are split
    layers.py      puts that plan to work
    layer.py       stands in for a module's `forward`
    operations.py  has the sequencer order each exchange, and order.py makes the calls around those
    exchange.py    what all ranks of a group then do together
    route.py       the all-to-alls
    local.py       this rank's experts, by the model's own code
    stand_ins.py   keeps one rank's experts out of files
"""
