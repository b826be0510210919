"""When collectives start, so that all ranks of a group start the same ones in the same order."""
