"""File formats that hold named columns, and the parsing of their cells."""
