"""Where a model's first values come from: the meta device, a weights file, or `zero.Init`."""
