"""Network modules and tensor operations."""
