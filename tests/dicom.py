"""Classic DICOM series, written straight from the standard's definitions."""

import io
import uuid

import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage
from scipy.spatial.transform import Rotation

AXIAL, SAGITTAL, CORONAL = np.array([[1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1.0]]).reshape(3, 2, 3)
OBLIQUE = Rotation.from_euler("xyz", [17, -9, 6], degrees=True).apply(AXIAL)
PATIENT = {"PatientName": "Müller^Jürgen", "PatientID": "X77015", "PatientBirthDate": "19510203"}
MPRAGE = {"ScanningSequence": ["GR", "IR"], "RepetitionTime": 2300, "EchoTime": 3, "InversionTime": 900, "FlipAngle": 9}
MPRAGE |= {"MRAcquisitionType": "3D"}
SPIN_ECHO_T1 = {"ScanningSequence": "SE", "RepetitionTime": 550, "EchoTime": 12}
T2 = {"ScanningSequence": "SE", "RepetitionTime": 4500, "EchoTime": 96}
FLAIR = {"ScanningSequence": ["SE", "IR"], "RepetitionTime": 9000, "EchoTime": 96, "InversionTime": 2500}
GRADIENT_ECHO = {"ScanningSequence": "GR", "RepetitionTime": 600, "EchoTime": 5, "FlipAngle": 20}
EPI = {"ScanningSequence": "EP", "RepetitionTime": 6000, "EchoTime": 60, "SliceThickness": 4}
PHASE = {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"], "RescaleSlope": 2, "RescaleIntercept": -4096}


def uid(*parts):
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, repr(parts)).int}"


def noise(seed, shape=(24, 20, 6)):
    return np.random.default_rng(seed).integers(1, 1000, shape)


def phase_pixels(radians):
    return np.round((radians + np.pi) / (2 * np.pi) * 4096).clip(0, 4095)


def write_series(root, number, pixels, directions=AXIAL, mm=(0.9, 1.1, 5), study=1, **attributes):
    """`pixels` is indexed [column, row, slice], and `mm` gives the steps along those axes. Return the files."""
    attributes, files = PATIENT | attributes, []
    study_uid = uid(attributes["PatientID"], study)
    axes = np.array([*directions, np.cross(*directions)]) * np.array(mm)[:, None]
    corner = np.array([3.0, -8, 11]) - (np.array(pixels.shape) - 1) / 2 @ axes
    for index in range(pixels.shape[2]):
        name = uid(study_uid, number, index, *map(attributes.get, ("EchoNumbers", "ImageType", "AcquisitionNumber")))
        dataset = Dataset()
        dataset.update(
            {
                "SpecificCharacterSet": "ISO_IR 100",
                "SOPClassUID": MRImageStorage,
                "SOPInstanceUID": name,
                "StudyInstanceUID": study_uid,
                "SeriesInstanceUID": uid(study_uid, number),
                "FrameOfReferenceUID": uid(study_uid),
                "StudyDate": f"2024010{study}",
                "StudyTime": "101500",
                "StudyID": "S1",
                "AccessionNumber": "A4242",
                "Modality": "MR",
                "Manufacturer": "SIEMENS",
                "PatientPosition": "HFS",
                "SeriesNumber": number,
                "InstanceNumber": index + 1,
                "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND"],
                "ImageComments": f"{attributes['PatientName']} {attributes['PatientID']}",
                "MRAcquisitionType": "2D",
                "InPlanePhaseEncodingDirection": "COL",
                "ImagePositionPatient": (corner + index * axes[2]).round(5).tolist(),
                "ImageOrientationPatient": directions.ravel().round(8).tolist(),
                "PixelSpacing": [mm[1], mm[0]],
                "SliceThickness": round(0.8 * mm[2], 3),
            }
            | attributes
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.set_pixel_data(pixels[:, :, index].T.astype("u2"), "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.save_as(stream := io.BytesIO(), enforce_file_format=True)
        files.append(root / f"{name[-12:]}.dcm")
        files[-1].write(stream.getvalue())
    return files


def read_series(folder):
    return [pydicom.dcmread(io.BytesIO((folder / path).read())) for path in sorted(folder.files()) if ".dcm" in path]


def world_points(dataset):
    """The RAS position of each pixel, as [row, column, 3], by the equation of the Image Plane module."""
    along, down = np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)
    rows, columns = np.indices((dataset.Rows, dataset.Columns))[..., None]
    steps = np.array(dataset.PixelSpacing, float)
    return (np.array(dataset.ImagePositionPatient, float) + rows * steps[0] * down + columns * steps[1] * along) * (
        -1,
        -1,
        1,
    )
