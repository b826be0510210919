"""`zerofit plan`: memory, traffic and speed on GPUs that need not be there, from the engine's plan and a trace."""
