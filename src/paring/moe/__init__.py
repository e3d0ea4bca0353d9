"""Dense feed-forward layers to mixtures of experts, with routers computed from their weights."""
