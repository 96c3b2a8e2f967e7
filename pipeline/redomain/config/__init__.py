"""Settings, and the registry of methods and labellers."""
