"""Opening the model that the user names."""
