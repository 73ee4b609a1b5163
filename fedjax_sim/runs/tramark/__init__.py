"""TraMark from the command line: its trigger images, and tracing a suspect model."""
