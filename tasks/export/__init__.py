"""Results as new DICOM series of the study that they were made from."""
