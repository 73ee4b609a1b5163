"""From examples as a reader found them to clients, splits and numeric features."""
