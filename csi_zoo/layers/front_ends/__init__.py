"""Front ends: fixed transforms that remove symmetries of the channel before a network."""
