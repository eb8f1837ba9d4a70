"""Description to label: extractor, classifier, calibration, OOD detection and interventions.

The models run on onnxruntime. No module here reads an image.
"""
