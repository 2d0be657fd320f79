"""From text and pictures to token arrays, token groups and geometry."""
