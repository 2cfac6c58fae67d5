import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
_DTYPES = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, np.uint32])

_LEAVES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 1000), start=st.integers(-5, 5)),
    st.builds(spaces.Box, st.just(0), st.just(100), _SHAPES, _DTYPES),
    st.builds(spaces.Box, st.just(-np.inf), st.just(np.inf), _SHAPES),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 9), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
    st.builds(spaces.Text, st.integers(1, 6)),
)


def _nested(inner):
    return st.one_of(
        st.builds(spaces.Tuple, st.lists(inner, min_size=1, max_size=3)),
        st.builds(spaces.Dict, st.dictionaries(st.text("abc. é", min_size=1), inner, min_size=1, max_size=3)),
    )


def standard_space():
    return st.recursive(_LEAVES, _nested, max_leaves=5)


def any_space():
    others = st.one_of(
        st.builds(spaces.Sequence, _LEAVES),
        st.builds(spaces.OneOf, st.lists(_LEAVES, min_size=1, max_size=2)),
        st.builds(spaces.Graph, st.builds(spaces.Discrete, st.just(3)), st.builds(spaces.Discrete, st.just(2))),
        st.builds(spaces.Dict, st.fixed_dictionaries({1: _LEAVES})),
        st.builds(spaces.Tuple, st.just(())),
    )
    return st.recursive(_LEAVES | others, _nested, max_leaves=5)


def plain(value):
    """With NumPy's scalars as Python's: a Discrete value is loaded as an int, a Box of shape () as an array."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
