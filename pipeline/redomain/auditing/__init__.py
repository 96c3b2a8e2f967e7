"""The checks of `redomain audit`. Each returns facts that can be stored as JSON."""
