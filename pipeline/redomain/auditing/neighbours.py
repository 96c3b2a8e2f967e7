"""Exact nearest neighbours by cosine similarity, in bounded memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from redomain.utils.progress import track_batches

_BLOCK_SIZE = 512


class Neighbours(NamedTuple):
    """Each image's nearest other images, nearest first. Both fields are [image, neighbour]."""

    similarities: Tensor
    indices: Tensor


def find_neighbours(embeddings: Tensor, count: int) -> Neighbours:
    """Return at most `count` neighbours of each of the unit-length `embeddings`."""
    count = min(count, len(embeddings) - 1)
    similarities = embeddings.new_empty(len(embeddings), count)
    indices = torch.empty(len(embeddings), count, dtype=torch.long)
    blocks = [block.numpy() for block in torch.arange(len(embeddings)).split(_BLOCK_SIZE)]
    for rows in track_batches("Finding neighbours", blocks):
        block = embeddings[rows] @ embeddings.T
        block[range(len(rows)), rows] = -torch.inf
        similarities[rows], indices[rows] = block.topk(count)
    return Neighbours(similarities, indices)
