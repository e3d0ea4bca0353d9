"""Integer weights and activations, retrained without labels."""
