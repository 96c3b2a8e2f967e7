"""A small trainer for tests of single steps."""

import numpy as np
import torch

from redomain.batching.batches import DeviceImages, build_training_set
from redomain.config import registry
from redomain.config.settings import Train
from redomain.engine.objective import Task
from redomain.engine.trainer import Trainer
from redomain.nn.backbones import Backbone


def build_trainer(pixels, method="erm", options=None, **settings):
    torch.manual_seed(0)
    defaults = {"steps": 4, "image_size": 16, "batch_size": 12, "lr": 0.01, "selection": "last"}
    train_settings, indices = Train(**defaults | settings), np.arange(len(pixels))
    images = DeviceImages(pixels, train_settings.image_size, torch.device("cpu"))
    data = build_training_set(images, indices % 3, indices // 30, train_settings, 0)
    task = Task(Backbone("small_cnn", 16), 3, 3, len(indices))
    objective = registry.find_plugin("method", method).load()(task, **options or {})
    return Trainer(objective, data, train_settings, method)
