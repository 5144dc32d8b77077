"""What happens on the host: one element, the loop over a batch, executors and saved state."""
