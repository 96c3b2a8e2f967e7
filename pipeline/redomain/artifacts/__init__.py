"""Stored artifacts: headers, hashes and job keys."""
