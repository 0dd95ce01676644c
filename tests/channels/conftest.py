import pytest


@pytest.fixture(scope="session")
def build_arrays():
    """A function that builds the full `bs_array` and `ut_array` of a scenario in Sionna."""
    from sionna.phy.channel.tr38901 import PanelArray

    def build_panel_arrays(scenario):
        geometry, frequency = scenario.geometry, scenario.carrier_frequency
        bs_polarization = ("dual", "cross") if geometry.polarizations == 2 else ("single", "V")
        ue_polarization = ("dual", "VH") if scenario.ue_polarizations == 2 else ("single", "V")
        bs_array = PanelArray(
            geometry.rows * scenario.subarray_rows,
            geometry.columns,
            *bs_polarization,
            "38.901",
            frequency,
            element_horizontal_spacing=scenario.element_spacing[0],
            element_vertical_spacing=scenario.element_spacing[1],
        )
        ut_shape = scenario.ue_rows, scenario.ue_columns
        ut_array = PanelArray(*ut_shape, *ue_polarization, "omni", frequency)
        return {"bs_array": bs_array, "ut_array": ut_array}

    return build_panel_arrays
