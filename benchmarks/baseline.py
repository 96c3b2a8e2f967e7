"""HTCL and FVD in plain PyTorch: fp32, PIL transforms per image, loops over classes."""

from collections.abc import Callable, Iterator
from itertools import combinations, product
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.photos import list_source_directories
from redomain.artifacts import pretrained_weights
from redomain.engine import devices

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TO_TENSOR = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


def build_stage2_step(data: Path, keep_memory: bool = False) -> Callable[[], None]:
    """Return a function that runs one step of HTCL's stage 2.

    Args:
        data: A domain/class/image directory.
        keep_memory: Whether the allocator retains freed memory, as it does in redomain.
    """
    if keep_memory:
        devices.configure_malloc()
    datasets = [
        ImageFolder(domain, _build_augmentation(0.7, 0.3))
        for domain in list_source_directories(data)
    ]
    loaders = [_cycle_batches(dataset, 32) for dataset in datasets]
    network = _load_resnet("resnet50").eval()  # frozen BatchNorm statistics
    classifier = nn.Linear(2048, len(datasets[0].classes)).to(DEVICE)
    parameters = [*network.parameters(), *classifier.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=5e-5, weight_decay=1e-6)

    def take_step() -> None:
        batches = [next(loader) for loader in loaders]
        features = [network(images.to(DEVICE)) for images, _ in batches]
        classes = [labels.to(DEVICE) for _, labels in batches]
        loss = F.cross_entropy(classifier(torch.cat(features)), torch.cat(classes))
        loss += torch.stack(
            [_compute_moment_distance(a, b) for a, b in combinations(features, 2)]
        ).mean()
        loss += _compute_contrastive_loss(features, classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return take_step


def build_stage1_step(data: Path) -> Callable[[], None]:
    """Return a function that runs one step of HTCL's stage 1, with the heterogeneity loss."""
    transform = transforms.Compose([transforms.Resize((224, 224)), *TO_TENSOR])
    datasets = [ImageFolder(domain, transform) for domain in list_source_directories(data)]
    domain_datasets = [
        StackDataset(dataset, [index] * len(dataset)) for index, dataset in enumerate(datasets)
    ]
    loader = _cycle_batches(ConcatDataset(domain_datasets), 64)
    network = nn.Sequential(_load_resnet("resnet18"), nn.Linear(512, 64), nn.BatchNorm1d(64)).to(
        DEVICE
    )
    classifier = nn.Linear(64, len(datasets[0].classes)).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, weight_decay=1e-6)

    def take_step() -> None:
        (images, classes), domains = next(loader)
        features = network(images.to(DEVICE))
        loss = F.cross_entropy(classifier(features), classes.to(DEVICE))
        for label, pair in product(classes.unique(), combinations(range(len(datasets)), 2)):
            a, b = (features[(classes == label) & (domains == domain)] for domain in pair)
            if min(len(a), len(b)) >= 2:
                within_distance = (F.pdist(a).mean() + F.pdist(b).mean()) / 2
                loss -= 0.01 * torch.log(torch.cdist(a, b).mean() / within_distance)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return take_step


def build_fvd_step(data: Path) -> Callable[[], None]:
    """Return a function that runs one FVD step after the warm-up.

    The memory bank is initialised to zero, which does not change the operations.
    """
    datasets = [
        ImageFolder(domain, _build_augmentation(0.8, 0.4))
        for domain in list_source_directories(data)
    ]
    loaders = [
        _cycle_batches(StackDataset(dataset, range(len(dataset))), 32) for dataset in datasets
    ]
    class_count = len(datasets[0].classes)
    network, classifier = _load_resnet("resnet18"), nn.Linear(512, class_count).to(DEVICE)
    parameters = [*network.parameters(), *classifier.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9, weight_decay=5e-4)
    banks = [torch.zeros(len(dataset), 512, device=DEVICE) for dataset in datasets]
    bank_classes = [torch.tensor(dataset.targets, device=DEVICE) for dataset in datasets]

    def take_step() -> None:
        samples, indices = zip(*(next(loader) for loader in loaders), strict=True)
        images, classes = (torch.cat(parts).to(DEVICE) for parts in zip(*samples, strict=True))
        features = network(images)
        for bank, bank_indices, values in zip(
            banks, indices, features.detach().split(32), strict=True
        ):
            bank[bank_indices] = values
        domain_means = [
            torch.stack([bank[labels == label].mean(0) for label in range(class_count)])
            for bank, labels in zip(banks, bank_classes, strict=True)
        ]
        log_probabilities = classifier(
            features - torch.stack(domain_means).mean(0)[classes]
        ).log_softmax(1)
        loss = F.cross_entropy(classifier(features), classes)
        loss += 0.1 * (log_probabilities.exp() * log_probabilities).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return take_step


def _build_augmentation(crop_scale: float, jitter: float) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(crop_scale, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(jitter, jitter, jitter, jitter),
            transforms.RandomGrayscale(0.1),
            *TO_TENSOR,
        ]
    )


def _load_resnet(name: str) -> nn.Module:
    network = torchvision.models.get_model(name)
    network.load_state_dict(load_file(str(pretrained_weights.locate_weights(name, "pretrained"))))
    network.fc = nn.Identity()
    return network.to(DEVICE)


def _cycle_batches(dataset: Dataset, batch_size: int) -> Iterator:
    worker_count = 4 if DEVICE.type == "cuda" else 0  # on a CPU, workers compete with training
    loader = DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
    )
    while True:
        yield from loader


def _compute_moment_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a.mean(0) - b.mean(0)).square().mean() + (a.T.cov() - b.T.cov()).square().mean()


def _compute_contrastive_loss(features: list[Tensor], classes: list[Tensor]) -> Tensor:
    domain_losses = []
    for domain, (domain_features, labels) in enumerate(zip(features, classes, strict=True)):
        other_features = torch.cat(features[:domain] + features[domain + 1 :])
        other_labels = torch.cat(classes[:domain] + classes[domain + 1 :])
        terms, anchor_count = [], 0
        for label in labels.unique():
            groups = (
                domain_features[labels == label],
                other_features[other_labels == label],
                domain_features[labels != label],
            )
            if (size := min(map(len, groups))) >= 2:
                anchor, positive, negative = (
                    group[torch.randperm(len(group))[:size]] for group in groups
                )
                terms.append(
                    torch.log1p(
                        _compute_moment_distance(anchor, positive)
                        / _compute_moment_distance(anchor, negative)
                    )
                )
                anchor_count += size
        domain_losses.append(torch.stack(terms).sum() / anchor_count)
    return torch.stack(domain_losses).mean()
