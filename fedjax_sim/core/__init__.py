"""The contracts that every other layer builds on."""
