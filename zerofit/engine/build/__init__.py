"""From a model and a config to an engine. builder.py has the order."""
