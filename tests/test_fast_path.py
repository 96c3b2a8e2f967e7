"""The fast path matches the reference implementation and never synchronises with the GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import naive
from redomain.batching import batches
from redomain.batching.augment import augment_images, draw_parameters
from redomain.batching.batches import Batch, DeviceImages, build_training_set
from redomain.config import registry
from redomain.config.settings import Augment, Train
from redomain.engine.objective import Task
from redomain.engine.trainer import Trainer
from redomain.labellers.components.exploration import Explorer
from redomain.methods.htcl import HTCL
from redomain.nn.backbones import Backbone

METHODS = registry.list_plugins("method")


def build_calibrated_resnet(name, images):
    """Build a torchvision ResNet with realistic BatchNorm statistics, weights and biases."""
    network = torchvision.models.get_model(name)
    for key, module in network.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
            last_in_block = key.endswith("bn3" if name == "resnet50" else "bn2")
            nn.init.uniform_(module.weight, *((0.05, 0.2) if last_in_block else (0.5, 1.5)))
            nn.init.normal_(module.bias, 0.3, 0.2)
    with torch.no_grad():
        network(images)
    return network.eval()


@pytest.mark.parametrize("name", ["resnet18", pytest.param("resnet50", marks=pytest.mark.slow)])
def test_loss_and_gradients_match_reference(name, tmp_path):
    torch.manual_seed(0)
    images = F.interpolate(torch.rand(8, 3, 4, 4), 48, mode="bilinear")
    classes, domains = torch.arange(8) % 2, torch.arange(8) // 4  # no set needs subsampling
    normalised = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(
        images
    )
    reference = build_calibrated_resnet(name, normalised)
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    head, reference.fc = nn.Linear(reference.fc.in_features, 2), nn.Identity()

    features = reference(normalised)
    loss = F.cross_entropy(head(features), classes)
    loss += naive.compute_contrastive_loss(features, classes, domains, lambda masks, size: masks)
    loss += naive.average_over_domain_pairs(naive.compute_moment_distance, features, domains)
    expected = torch.autograd.grad(loss, list(reference.parameters()))

    def run_fast_path(dtype):
        objective = HTCL(
            Task(Backbone(name, 48, tmp_path / "weights.safetensors", True, dtype), 2, 2, 8)
        )
        objective.classifier = head
        total = sum(objective.train().losses(Batch(images, classes, domains, None)).values())
        gradients = torch.autograd.grad(total, list(objective.backbone.parameters()))
        assert {tensor.dtype for tensor in (total, *gradients)} == {torch.float32}
        return total, gradients

    total, gradients = run_fast_path(torch.float32)
    torch.testing.assert_close(total, loss)
    for actual_gradient, expected_gradient in zip(gradients, expected, strict=True):
        assert (actual_gradient - expected_gradient).norm() < 5e-3 * expected_gradient.norm()

    total, gradients = run_fast_path(torch.bfloat16)
    torch.testing.assert_close(total, loss, rtol=0.03, atol=0)
    flat = (
        torch.cat([tensor.flatten() for tensor in tensors]).double()
        for tensors in (gradients, expected)
    )
    assert F.cosine_similarity(*flat, dim=0) > 0.95


def test_frozen_batchnorm_keeps_statistics_and_saves_no_activations():
    def measure_saved_bytes(backbone):
        sizes = {}

        def record_size(tensor):
            if len(tensor) == 5 and tensor.dim() == 4:
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            backbone.train()(torch.rand(5, 3, 32, 32))
        return sum(sizes.values())

    frozen = Backbone("resnet18", 32, freeze_batchnorm=True)
    assert measure_saved_bytes(frozen) < 0.65 * measure_saved_bytes(Backbone("resnet18", 32))
    assert not frozen.network.bn1.running_mean.any()


@pytest.mark.parametrize("name", [*METHODS, "stage 1"])
def test_step_reads_no_device_values(name):
    """Tensors on the meta device have no values, so reading one raises an error."""
    backbone = Backbone("small_cnn", 16)
    task = Task(backbone, 3, 3, 50)
    objective = Explorer(task, 0.01) if name == "stage 1" else METHODS[name].load()(task)
    objective.is_exploring = objective.is_warmed_up = True
    pixels = torch.empty(24, 20, 20, 3, dtype=torch.uint8, device="meta")
    parameters = draw_parameters(np.full((24, 2), 40), Augment(), np.random.default_rng(0))
    images = augment_images(pixels, torch.tensor(parameters, device="meta"), 16)
    labels = torch.empty(3, 24, dtype=torch.long, device="meta")
    batch = Batch(images, *labels, (slice(0, 12), slice(12, 24)))
    sum(objective.to("meta").losses(batch).values()).backward()
    assert backbone.network[0].weight.grad.is_meta


def test_resident_and_streamed_images_are_equal(pixels, monkeypatch):
    streamed = DeviceImages(pixels, 24, torch.device("cpu"))
    monkeypatch.setattr(batches, "_fits_on_device", lambda size, device: True)
    monkeypatch.setattr(batches, "INFERENCE_BATCH_SIZE", 32)
    resident, positions = DeviceImages(pixels, 24, torch.device("cpu")), np.array([89, 3, 3, 40])
    assert resident.resident is not None
    assert torch.equal(resident.load_plain(positions), streamed.load_plain(positions))


@pytest.mark.parametrize("name", [name for name in METHODS if METHODS[name].load().is_capturable])
def test_capturable_step_has_fixed_operation_sequence(pixels, monkeypatch, name):
    """CUDA graphs require constant operations, shapes, scalars and tensor addresses."""

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments, options=None):
            if operation.namespace == "aten":
                leaves = tree_leaves((arguments, options))
                trace.append((operation, [getattr(leaf, "shape", leaf) for leaf in leaves]))
            return operation(*arguments, **options or {})

    def record_update(*arguments):
        assert len(arguments) == 2  # the spans, and one uploaded tensor
        with Recorder():
            return update(*arguments)

    monkeypatch.setattr(batches, "_fits_on_device", lambda size, device: True)
    train_settings, labels = Train(steps=8, image_size=16, batch_size=24), np.arange(len(pixels))
    images = DeviceImages(pixels, train_settings.image_size, torch.device("cpu"))
    data = build_training_set(images, labels % 3, labels // 30, train_settings, 0)
    single_phase = {"jump_at": 0, "member_count": 1}
    options = {key: single_phase[key] for key in single_phase.keys() & METHODS[name].defaults}
    objective = METHODS[name].load()(Task(Backbone("small_cnn", 16), 3, 3, len(labels)), **options)
    trainer = Trainer(objective, data, train_settings, name)
    update, trainer._update = trainer._update, record_update
    states = []
    for _ in range(5):  # every phase has begun by the third
        trace = []
        trainer.take_step()
        sums = getattr(trainer.selection, "running_sum", [])
        tensors = [*objective.parameters(), *objective.buffers(), *sums]
        states.append((trace, [tensor.data_ptr() for tensor in tensors]))
    assert states[2] == states[3] == states[4]


def test_subclass_is_not_capturable_by_default():
    class Subclass(HTCL):
        pass

    assert HTCL.is_capturable and not Subclass.is_capturable
