import pytest

from tests.fronts import Arena


@pytest.mark.parametrize("name", ["epsilon_underflow", "external_data"])
def test_the_front_has_99_percent_of_the_exhaustive_hypervolume(case, name, tmp_path):
    arena = Arena(case(name).folder, "fp16-share")
    assert arena.search(tmp_path / "out", seed=0)[0] >= 0.99 * arena.exhaustive
