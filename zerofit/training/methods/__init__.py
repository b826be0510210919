"""Methods that change training. Each is a plain function, and a callback that applies it in `fit`."""
