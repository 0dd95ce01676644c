"""The token autoencoder, its components, and the builders that configure it."""
