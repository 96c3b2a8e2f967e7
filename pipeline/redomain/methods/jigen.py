"""Domain generalization by solving jigsaw puzzles (Carlucci et al., 2019)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.config.distributions import Uniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.errors import RedomainError
from redomain.kinds import PositiveInt, UnitInterval, Weight

COMPARES_DOMAINS = False
NEEDS_IMAGES = True
SEARCH_SPACE = {"weight": Uniform(0.1, 0.9), "ordered_share": Uniform(0.6, 0.9)}
_GRID_SIDE = 3
_CANDIDATE_COUNT = 5000
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class JiGen(Objective, capturable=True):
    """Shuffles the 3 × 3 tiles of some images, and predicts the permutation with a second head.

    Args:
        permutation_count: The number of permutations besides the identity.
        ordered_share: The probability that an image is exempt from shuffling.
        tile_grayscale: The probability that a tile is converted to greyscale.
    """

    permutations: Tensor

    def __init__(
        self,
        task: Task,
        *,
        weight: Weight = 0.7,
        permutation_count: PositiveInt = 30,
        ordered_share: UnitInterval = 0.9,
        tile_grayscale: UnitInterval = 0.1,
    ) -> None:
        if permutation_count > _CANDIDATE_COUNT // 5:
            raise RedomainError(
                f"Setting stage2.jigen.permutation_count is {permutation_count}, but must be at "
                f"most {_CANDIDATE_COUNT // 5}, such as 30."
            )
        super().__init__(task)
        self.weight, self.ordered_share, self.tile_grayscale = weight, ordered_share, tile_grayscale
        permutations = torch.from_numpy(select_permutations(permutation_count))
        self.register_buffer("permutations", permutations, persistent=False)
        self.puzzle_classifier = nn.Linear(task.backbone.width, len(permutations))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        count, device = len(batch.images), batch.images.device
        puzzles = torch.randint(len(self.permutations), (count,), device=device)
        puzzles = puzzles * (torch.rand(count, device=device) >= self.ordered_share)
        is_gray = torch.rand(count, _GRID_SIDE**2, device=device) < self.tile_grayscale
        features = self.backbone(shuffle_tiles(batch.images, self.permutations[puzzles], is_gray))
        puzzle_loss = F.cross_entropy(self.puzzle_classifier(features), puzzles)
        return {
            "classification": F.cross_entropy(self.classifier(features), batch.classes),
            **weighted("jigsaw", self.weight, puzzle_loss),
        }


def select_permutations(count: int) -> np.ndarray:
    """Return the identity and `count` permutations, each far in Hamming distance from the rest.

    They are chosen greedily from a fixed random sample, so they are the same in every run.
    """
    candidates = np.random.RandomState(0).rand(_CANDIDATE_COUNT, _GRID_SIDE**2).argsort(1)
    selected, min_distances = [np.arange(_GRID_SIDE**2)], np.full(_CANDIDATE_COUNT, np.inf)
    for _ in range(count):
        min_distances = np.minimum(min_distances, (candidates != selected[-1]).sum(1))
        selected.append(candidates[min_distances.argmax()])
    return np.stack(selected)


def shuffle_tiles(images: Tensor, permutations: Tensor, is_gray: Tensor) -> Tensor:
    """Return `images` with tile `permutations[i, t]` of image i at row-major position t.

    Positions in the [image, tile] mask `is_gray` become greyscale. If the side is not a multiple
    of 3, the last one or two rows and columns are unchanged.
    """
    count, tile_side = len(images), images.shape[-1] // _GRID_SIDE

    def view_tiles(values: Tensor) -> Tensor:  # [image, row, column, channel, y, x]
        grid = values[..., : _GRID_SIDE * tile_side, : _GRID_SIDE * tile_side]
        return grid.unfold(2, tile_side, tile_side).unfold(3, tile_side, tile_side).movedim(1, 3)

    image_indices = torch.arange(count, device=images.device)[:, None]
    tiles = view_tiles(images)[image_indices, permutations // _GRID_SIDE, permutations % _GRID_SIDE]
    gray = sum(weight * tiles.narrow(2, index, 1) for index, weight in enumerate(_LUMA_WEIGHTS))
    tiles, shuffled = torch.where(is_gray[..., None, None, None], gray, tiles), images.clone()
    view_tiles(shuffled).copy_(tiles.unflatten(1, (_GRID_SIDE, _GRID_SIDE)))
    return shuffled
