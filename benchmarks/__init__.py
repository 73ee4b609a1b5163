"""Times this project beside its peers."""
