"""Training, validation, model selection, inference and device management."""
