"""Prints timm's model names as JSON. Planning runs this as a subprocess, to avoid importing torch.

Each name maps to the hub repository and the URL of its pretrained weights. Either may be null.
"""

import json
import sys

import timm

if __name__ == "__main__":
    configs = {
        name: timm.models.get_pretrained_cfg(name)
        for name in (*timm.list_models(), *timm.list_pretrained())
    }
    locations = {
        name: (config.hf_hub_id or None, config.url or None) if config else (None, None)
        for name, config in configs.items()
    }
    json.dump(locations, sys.stdout)
