"""Reading and writing sharded state from outside a pass: for checkpoints, export, methods and the user."""
