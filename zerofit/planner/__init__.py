"""`zerofit plan`: memory and traffic for GPUs that need not be there, from the engine's plan and the cost models."""
