"""The GPU back end: XLA's options and kernel rewrites. Only a GPU run imports it."""
