"""When weights are unsharded and resharded, and what becomes of the user's writes to them."""
