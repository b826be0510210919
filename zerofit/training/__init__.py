"""What is built on the engine's public API."""
