"""The arguments of `load` and `inspect` that describe a user's array."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, StrictFloat

from csi_zoo.core.geometry import Geometry, validate_geometry
from csi_zoo.core.validation import (
    Count,
    NonNegativeCount,
    OneOf,
    validate_period,
    validated_dataclass,
)
from csi_zoo.files.axes import INNER_DIMENSIONS, PORT_ORDER, parse_port_order

_CARTESIAN_PARTS = ["real,imag", "imag,real"]
_POLAR_PARTS = [
    parts
    for magnitude in ("magnitude", "db")
    for phase in ("radians", "degrees")
    for parts in (f"{magnitude},{phase}", f"{phase},{magnitude}")
]
# The options that apply only to an array with one of these dimensions.
_REQUIRED_DIMENSIONS = {
    "tone_order": ("subcarriers", "delays"),
    "guard_tones": ("subcarriers", "delays"),
    "subband_size": ("subcarriers", "delays"),
    "first_resource_block": ("subcarriers", "delays"),
    "delay_transform": ("delays",),
    "angle_transform": ("angles",),
}

Transform = Annotated[str, OneOf(["fft", "ifft", "fft+fftshift", "ifft+fftshift"])]


@validated_dataclass
class LoadOptions:
    """The validated arguments of `load`. The command line's file options derive from the fields.

    `None` means the default of `load`, which is then verified against the array's values.

    Attributes:
        geometry: COLUMNSxROWSxSUBBANDS, such as 4x4x12. Add x1 for one polarization.
        kind: The content of the array: eigenvectors or channels.
        variable: The name of the array, or of its two parts: re,im.
        axes: The dimensions of each axis, such as 'ports*reim,subbands,samples'.
        period: The seconds between the slots in `axes`.
        parts: The two parts of a value, such as real,imag or db,degrees.
        offset: The stored value that represents zero.
        port_order: The panel's dimensions, the slowest first.
        tone_order: ascending or dc_first.
        guard_tones: LOWER,UPPER: the numbers of edge tones to drop.
        subband_size: The resource blocks in a subband, or 'even'.
        first_resource_block: The common resource block of the first tone.
        delay_transform: ifft or fft, optionally followed by +fftshift.
        angle_transform: fft or ifft, optionally followed by +fftshift.
    """

    geometry: Annotated[Geometry, BeforeValidator(validate_geometry)] | None = None
    kind: Annotated[str, OneOf(INNER_DIMENSIONS)] = "eigenvectors"
    variable: str | Sequence[str] | None = None
    axes: str | Sequence[str] | None = None
    period: Annotated[float, BeforeValidator(validate_period)] | None = None
    parts: Annotated[str, OneOf(_CARTESIAN_PARTS + _POLAR_PARTS)] | None = None
    offset: StrictFloat | None = None
    port_order: str = PORT_ORDER
    tone_order: Annotated[str, OneOf(["ascending", "dc_first"])] | None = None
    guard_tones: tuple[NonNegativeCount, NonNegativeCount] | None = None
    subband_size: Count | Literal["even"] | None = None
    first_resource_block: NonNegativeCount | None = None
    delay_transform: Transform | None = None
    angle_transform: Transform | None = None

    def __post_init__(self) -> None:
        parse_port_order(self.port_order)
        if self.period is not None and "slots" not in str(self.axes):
            raise ValueError(
                "`period` requires `axes` with an axis named slots, which is never inferred. "
                f"Received `period` {self.period:g} and `axes` {self.axes!r}. For a file that "
                "csi_zoo wrote, omit both."
            )
        if self.first_resource_block is not None and self.subband_size == "even":
            raise ValueError(
                '`first_resource_block` does not apply to subband_size="even". Received: '
                f"{self.first_resource_block}"
            )

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Return the options among a function's `arguments`. `None` selects a field's default."""
        values = {field.name: arguments.get(field.name) for field in fields(cls)}
        return cls(**{name: value for name, value in values.items() if value is not None})

    @property
    def is_polar(self) -> bool:
        """Whether `parts` names a magnitude and a phase."""
        return self.parts in _POLAR_PARTS

    def list_overrides(self) -> list[str]:
        """Return the names of the fields that differ from their defaults, except `geometry`."""
        names = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return [name for name in names if name != "geometry"]

    def reject_overrides(self, source_name: str) -> None:
        """Raise a `ValueError` if an option is set for `source_name`, which csi_zoo wrote."""
        for name in self.list_overrides():
            raise ValueError(
                f"{source_name} has csi_zoo metadata, so `{name}` does not apply. "
                f"Received: {getattr(self, name)!r}"
            )

    def validate_dimensions(self, sizes: Mapping[str, int]) -> None:
        """Raise a `ValueError` if an option is missing or unused for the dimensions in `sizes`."""
        if self.period is None and "slots" in sizes:
            raise ValueError(
                f"An axis of {sizes['slots']} slots in `axes` requires `period`, the slot interval "
                "in seconds. Received: None"
            )
        for name, required_dimensions in _REQUIRED_DIMENSIONS.items():
            if getattr(self, name) is not None and sizes.keys().isdisjoint(required_dimensions):
                raise ValueError(
                    f'`{name}` requires kind="channels" and `axes` with '
                    f"{' or '.join(required_dimensions)}. Received the dimensions "
                    f"{', '.join(sizes)}."
                )
