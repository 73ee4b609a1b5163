"""The CPU back end: streams, XLA's options and kernel rewrites. Only a CPU run imports it."""
