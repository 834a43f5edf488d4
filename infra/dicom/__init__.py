"""Reading DICOM: headers through pydicom, and voxels through dcm2niix."""
