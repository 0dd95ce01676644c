import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from csi_zoo.core.bit_fields import BitFields


@given(
    st.lists(
        st.integers(0, 80).flatmap(
            lambda width: st.tuples(st.just(width), st.integers(0, 2**width - 1))
        ),
        min_size=1,
    )
)
def test_pack_concatenates_binary_digits(fields):
    widths, values = zip(*fields, strict=True)
    bit_fields = BitFields(widths)
    bits = bit_fields.pack(np.array([values], object))
    assert "".join(map(str, bits[0])) == "".join(
        f"{value:0{width}b}" for width, value in fields if width
    )
    assert bit_fields.unpack(bits).tolist() == [list(values)]


def test_unpack_clamps_out_of_range_value():
    assert BitFields.from_ranges([5, 1, 4]).unpack(np.ones((1, 5), np.uint8)).tolist() == [
        [4, 0, 3]
    ]
