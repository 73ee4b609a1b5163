"""Reference models, and adapters that turn a model into a Task."""
