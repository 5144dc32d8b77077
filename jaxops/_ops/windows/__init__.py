"""Convolution and pooling: the operators that slide a window."""
