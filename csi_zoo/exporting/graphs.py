"""A model's encoder and decoder as real-valued graphs, from pairs to bits and back."""

import numpy as np

from csi_zoo.core.pairs import Tensor
from csi_zoo.data.sample_types import SampleType
from csi_zoo.exporting.formats import Graph
from csi_zoo.models.report_graphs import ReportGraphs, normalize_input, pack_bits, unpack_bits


def get_tensor_names(sample_type: SampleType) -> tuple[str, str]:
    """Return the names of the encoder's input and of the decoder's output for `sample_type`."""
    output_name = "precoders" if sample_type.has_unit_outputs else "reconstructions"
    return sample_type.array_name, output_name


def build_stateless_graphs(
    report_graphs: ReportGraphs, sample_type: SampleType, x: np.ndarray, bits: np.ndarray
) -> dict[str, Graph]:
    """Return the encoder and the decoder by file stem, for inputs like the pairs `x` and `bits`."""
    input_name, output_name = get_tensor_names(sample_type)

    def encode(x: Tensor) -> Tensor:
        x = normalize_input(x, sample_type.scale_axes)
        return pack_bits(report_graphs.fields, report_graphs.to_fields(x))

    def decode(bits: Tensor) -> Tensor:
        return report_graphs.from_fields(unpack_bits(report_graphs.fields, bits))

    return {
        "encoder": Graph(encode, {input_name: x}, ("bits",)),
        "decoder": Graph(decode, {"bits": bits}, (output_name,)),
    }
