"""The host's work before a round: who takes part, for how many steps, and in which slots."""
