"""Reading MXNet checkpoints."""
