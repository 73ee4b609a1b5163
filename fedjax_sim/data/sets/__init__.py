"""One module for each data set that needs more than a reader."""
