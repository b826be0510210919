"""The engine's side of saving and loading, by call, by step count or on a signal."""
