import pickle
from dataclasses import FrozenInstanceError, asdict, replace
from typing import Annotated

import numpy as np
import pytest

from csi_zoo.core.geometry import ULA, Geometry
from csi_zoo.core.validation import (
    Count,
    NumberRange,
    OneOf,
    PositiveNumber,
    parse_value,
    validated_dataclass,
)

Speed = Annotated[float, NumberRange(0, 500, "km/h")]


@validated_dataclass
class Config:
    user_count: Count
    speeds: tuple[Speed, Speed] = (3.0, 30.0)
    traffic: Annotated[str, OneOf(["full", "ftp1"])] = "full"
    load: PositiveNumber | None = None
    offset: float = 0.0
    indoor: bool = False
    geometry: Geometry = ULA

    def __post_init__(self):
        if self.traffic == "ftp1" and self.load is None:
            raise ValueError("`traffic` 'ftp1' requires `load`.")


def test_constructor_converts_to_python_values():
    actual = Config(np.int64(2), [np.float32(1), 2], load=np.float32(0.5), indoor=np.True_)
    assert repr(actual) == repr(Config(2, (1.0, 2.0), load=0.5, indoor=True))


def test_instance_supports_dataclass_operations():
    config = Config(2)
    assert len({config, pickle.loads(pickle.dumps(config)), Config(**asdict(config))}) == 1
    assert parse_value(Config, asdict(config), "config.json") == config
    assert replace(config, user_count=3) == Config(3)
    with pytest.raises(FrozenInstanceError):
        config.user_count = 3


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"user_count": True}, "^`user_count` must be .* at least 1. Received: True$"),
        ({"user_count": 2.5}, "^`user_count` must be .* Received: 2.5$"),
        ({"speeds": (1, np.nan)}, "^`speeds` must be from 0 to 500 km/h. Received: nan$"),
        ({"speeds": [1]}, r"^`speeds` has too few items. Received: \[1\]$"),
        ({"offset": np.nan}, "^`offset`.* finite .* Received: nan$"),
        ({"load": 0}, "^`load`.* greater than 0. Received: 0$"),
        ({"traffic": "ftp"}, "^`traffic`.*'ftp'. Did you mean 'ftp1'"),
        ({"traffic": "ftp1"}, "^`traffic` 'ftp1' requires `load`.$"),
        ({"users": 1}, "^`users` is an unknown key.$"),
    ],
)
def test_invalid_field_raises_one_line_error(changes, expected):
    with pytest.raises(ValueError, match=expected):
        replace(Config(2), **changes)
