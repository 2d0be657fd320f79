"""Reading published checkpoints and writing our own."""
