"""One module for each file format. Each turns files into a Pool."""
