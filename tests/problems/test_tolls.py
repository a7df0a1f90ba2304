import numpy as np
import pytest

from dsbo_jax import problems

PARALLEL = problems.Roads(np.eye(2), [1, 2], [1, 1])
# Two choices in series: four routes, but only two degrees of freedom in the link flows.
SERIES = problems.Roads([[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]], [1] * 4, [1] * 4)


@pytest.mark.parametrize(
    ("roads", "demands", "links", "cause"),
    [
        (PARALLEL._replace(slopes=[1]), [1], [0], "shapes"),
        (PARALLEL._replace(slopes=[1, -1]), [1], [0], "slopes must be"),
        (PARALLEL._replace(slopes=[0, 0]), [1], [0], "not unique"),
        (SERIES, [1], [0], "not unique"),
        (PARALLEL, [1, np.nan], [0], "demands must be finite"),
        (PARALLEL, [0, 0], [0], "positive entry"),
        (PARALLEL, 1, [0], "vector"),
        (PARALLEL, [1], [2], "from 0 to 1"),
        (PARALLEL, [1], [0, 0], "distinct"),
        (PARALLEL, [1], [], "tolled_links"),
    ],
)
def test_invalid_game_is_rejected(roads, demands, links, cause):
    with pytest.raises(ValueError, match=cause):
        problems.tolls(roads, demands, links)
