"""What a search has found, as text, a config and a page."""
