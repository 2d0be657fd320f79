"""Loading, applying and generating, and parity with PyTorch."""
