"""What lasts from round to round: State, the stores of clients' state, and their files."""
