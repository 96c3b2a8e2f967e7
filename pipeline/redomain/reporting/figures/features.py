"""Extracts a trained model's backbone features for a sample of its split."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from redomain.batching.batches import DeviceImages
from redomain.data.dataset import Dataset
from redomain.data.image_cache import CachedImages
from redomain.data.preprocessing import Preprocessing
from redomain.engine import devices, model_io
from redomain.engine.validation import evaluation_mode
from redomain.planning.plan import Row


def compute_run_features(
    row: Row, roles: list[str], max_count: int
) -> tuple[pd.DataFrame, np.ndarray, CachedImages]:
    """Compute features with the model of the first run of `row`.

    Args:
        row: A table row whose first run has finished.
        roles: The split roles to sample from: "train", "val" or "test".
        max_count: The maximum number of images.

    Returns:
        The sampled rows of the split, their features and their images, in the same order.
    """
    run, image_size = row.runs[0], row.settings.train.image_size
    prepared_directory = run.prepare_job.output_file.parent
    dataset = Dataset(row.data.path, row.settings.values)
    dataset.is_summary_logged = True  # or each row would repeat the workflow's summary
    dataset = dataset.prepare(prepared_directory)
    samples, _ = dataset.read_split(run.split_job.output_file)
    samples = samples[samples["role"].isin(roles)]
    samples = samples.sample(min(max_count, len(samples)), random_state=0).reset_index(drop=True)
    images = dataset.load_pixels(samples["path"], image_size, prepared_directory)
    model_file = run.train_job.output_file
    preprocessing = Preprocessing.from_header(model_io.read_header(model_file))
    # Always use the CPU: a cluster's login node may have no GPU.
    with devices.acquire_device(replace(row.settings.compute, device="cpu")) as device:
        backbone = model_io.load_model(model_file, device).backbone
        device_images = DeviceImages(images.with_preprocessing(preprocessing), image_size, device)
        with evaluation_mode(backbone):
            features = torch.cat(
                [
                    backbone(device_images.load_plain(batch))
                    for batch in device_images.iterate_batches()
                ]
            )
    return samples, features.numpy(), images
