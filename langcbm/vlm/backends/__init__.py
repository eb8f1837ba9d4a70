"""Where the VLM runs: in this process on torch (local.py), or on a server (remote.py)."""

from typing import Protocol

from langcbm.vlm.outputs import Readout
from langcbm.vlm.settings import InferenceConfig


class VlmBackend(Protocol):
    """A loaded VLM. Its constructor resolves `config`, and builds `readout` from that."""

    config: InferenceConfig
    readout: Readout
