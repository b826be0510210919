"""Reading and writing a checkpoint's files, and making an error on one rank that of all."""
