"""Building blocks that labellers share."""
