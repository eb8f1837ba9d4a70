"""DICOM decoding. These modules load pydicom, so they are imported on the first DICOM file."""
