"""A single-threaded onnxruntime session, and the versions with which graphs are exported."""

import json

import onnxruntime

OPSET = 20  # onnx's default opset is newer than onnxruntime accepts
ML_OPSET = 4
IR_VERSION = 10


class OnnxSession(onnxruntime.InferenceSession):
    def __init__(self, graph: bytes) -> None:
        options = onnxruntime.SessionOptions()
        # The graphs are tiny, and a thread pool's spin-waiting would take cores from the VLM.
        options.intra_op_num_threads = 1
        super().__init__(graph, options, providers=["CPUExecutionProvider"])

    def get_metadata_list(self, key: str) -> list[str]:
        """Return the JSON list stored under `key` in the graph's metadata."""
        names: list[str] = json.loads(self.get_modelmeta().custom_metadata_map[key])
        return names
