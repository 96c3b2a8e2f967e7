"""Stage 1 labellers, one per module. A labeller assigns a domain to each source image."""
