"""What the operators and the bridge both stand on."""
