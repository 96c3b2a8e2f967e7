"""Dataset download, scanning, decoding and splitting."""
