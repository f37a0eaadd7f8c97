"""Archives written and read by kaldi-native-io, a port of Kaldi's own code."""

import kaldi_native_io as native
import numpy as np

from mpitrain.kaldi.archive import entries
from mpitrain.kaldi.streams import open_file

COMPRESSIONS = {
    "CM": "kSpeechFeature",
    "CM2": "kTwoByteAuto",
    "CM3": "kOneByteAuto",
    "mixed": "kAutomaticMethod",
}
MATRIX_FORMS = ["FM", "DM", "text", *COMPRESSIONS]
VECTOR_FORMS = ["FV", "DV", "text vector"]


def write(folder, arrays, form, name="x"):
    """Returns the archive and its scp file."""
    ark, scp = folder / f"{name}.ark", folder / f"{name}.scp"
    specifier = f"ark{',t' if 'text' in form else ''},scp:{ark},{scp}"
    if form in COMPRESSIONS:
        with native.CompressedMatrixWriter(specifier) as writer:
            for key, array in arrays.items():
                writer.write(key, np.float32(array), getattr(native.CompressionMethod, COMPRESSIONS[form]))
    else:
        kind = ("Double" if form[0] == "D" else "Float") + ("Vector" if form in VECTOR_FORMS else "Matrix")
        with getattr(native, f"{kind}Writer")(specifier) as writer:
            for key, array in arrays.items():
                writer.write(key, np.array(array, "f8" if form[0] == "D" else "f4"))
    return ark, scp


def read(path, kind="Matrix"):
    with getattr(native, f"SequentialFloat{kind}Reader")(f"{path.suffix[1:]}:{path}") as reader:
        return {key: array.copy() for key, array in reader}


def scan_archive(path):
    """The id and location of each entry, as mpitrain finds them without an scp file."""
    with open_file(path) as stream:
        for key, location, _ in entries(stream):
            yield key, location
