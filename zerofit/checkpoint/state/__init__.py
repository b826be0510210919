"""What a run's state consists of, and under which keys each part is stored."""
