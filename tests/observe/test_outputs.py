"""The default metric: what it reads from a graph and its samples, and the similarity that follows."""

import numpy as np
import pytest

from mpsearch.observe.outputs import read_outputs
from mpsearch.observe.reference import open_cpu
from mpsearch.records.options import Options
from mpsearch.similarity import Comparer
from tests.emulation import reference_of
from tests.graphs import load, normal, parse


class Judge:
    def __init__(self, proto, samples, **options):
        model = load(proto)
        run, comparer = open_cpu(model, ()), Comparer(model.outputs, Options(**options))
        self.reference = reference_of(model, samples)
        self.comparer = comparer.knowing(read_outputs(model, comparer.automatic, self.reference, run))

    def __call__(self, change, index=0):
        """The similarity once `change` has edited a copy of a sample's outputs."""
        actual = {name: values.copy() for name, values in self.reference.samples[index].outputs.items()}
        change(*actual.values())
        return min(
            item.similarity
            for item in self.reference.compare(self.comparer, self.reference.samples[index], actual).values()
        )

    @property
    def words(self):
        return next(iter(self.comparer.kinds.values())).describe()


def passing_through(arrays, **options):
    """For an output of which the graph says nothing."""
    kind = {"f": "float", "i": "int64", "b": "bool"}[arrays[0].dtype.kind]
    arrays = [array.astype(np.float32) if kind == "float" else array for array in arrays]
    dims = ",".join(f"d{axis}" for axis in range(arrays[0].ndim))
    text = f"g ({kind}[{dims}] x) => ({kind}[{dims}] y) {{ y = Identity(x) }}"
    return Judge(parse(text), [{"x": array} for array in arrays], **options)


def scale(where, factor):
    def change(values):
        values[where] *= factor

    return change


def put(where, value):
    return lambda values: values.__setitem__(where, value)


@pytest.mark.parametrize(
    ("ending", "rank", "scores", "words"),
    [
        ("y = Identity(p)", "a,b", np.s_[:, 4:], "axis 1 (0:4 | 4:6)"),
        ("y = Transpose(p)", "a,b", np.s_[4:], "axis 0 (0:4 | 4:6)"),
        ("y = Reshape(p, flat)", "a", np.s_[5::6], "axis 0 (0:4 | 4:6)"),
    ],
)
def test_concatenated_pieces_are_scored_apart(ending, rank, scores, words):
    text = f"""g (float[n,4] boxes, float[n,2] scores) => (float[{rank}] y) <int64[1] flat = {{-1}}> {{
        p = Concat<axis = 1>(boxes, scores) {ending} }}"""
    samples = [{"boxes": 600 + normal(n, 4), "scores": np.full((n, 2), 0.5, "f")} for n in (5, 7, 9)]
    judge, plain = Judge(parse(text), samples), Judge(parse(text), samples, metric="l2")
    assert words in judge.words
    assert judge(scale(scores, 1.5)) == pytest.approx(1 - 0.5 / 2**0.5 if rank == "a" else 0.5)
    assert plain(scale(scores, 1.5)) > 0.999


@pytest.mark.parametrize("scores", [lambda n: 2 * n, lambda n: 3])
def test_pieces_along_an_axis_that_varies(scores):
    text = "g (float[a] boxes, float[b] scores) => (float[c] y) { y = Concat<axis = 0>(boxes, scores) }"
    judge = Judge(parse(text), [{"boxes": 600 * normal(4 * n), "scores": normal(scores(n))} for n in (5, 7, 9, 20)])
    assert judge(scale(np.s_[80:], 1.5), index=3) == pytest.approx(0.5)


def test_columns_of_another_scale_are_scored_apart_without_a_concat():
    judge = passing_through([normal(50, 6, seed=seed) * [500, 500, 20, 20, 0.1, 0.1] for seed in range(4)])
    assert judge.words == "numbers, in parts along axis 1 (0:2 | 2:4 | 4:6)"
    assert judge(scale(np.s_[:, 4:], 1.25)) == pytest.approx(0.75)


def test_ordinary_outputs_are_one_part_and_score_as_l2_does():
    dead = np.where(np.arange(384) % 100 == 7, 1e-6, 1)
    probabilities = np.exp(-np.arange(20.0))
    for arrays in (
        [normal(1, 1000, seed=seed) for seed in range(2)],
        [normal(30, 384, seed=seed) * dead for seed in range(4)],
        [np.tile(probabilities / probabilities.sum(), (50, 1))] * 4,
    ):
        judge = passing_through(arrays)
        assert judge.words == "numbers" and judge(scale(np.s_[:], 1.02)) == pytest.approx(0.98)


@pytest.mark.parametrize(("filler", "added"), [(-1e9, 0), (np.finfo("f").min, 0), (-1e4, 1), (-9999, 0), (-np.inf, 0)])
def test_fillers_hide_nothing_and_must_stay_fillers(filler, added):
    def masked(seed):
        values = normal(8, 40, seed=seed)
        return np.where(normal(8, 40, seed=seed + 9) > 0, values, filler + added * values)

    judge = passing_through(arrays := [masked(seed) for seed in range(4)])
    real = arrays[0] > -100
    assert judge(scale(real, 1.1)) == pytest.approx(0.9)
    assert judge(put(~real, np.maximum(arrays[0][~real], -65504).astype(np.float16))) > 0.999
    assert judge(put(~real, 0)) == judge(put(~real, np.nan)) == 0


def test_rows_of_minus_one_do_not_thin_out_the_error():
    arrays = [np.where(np.arange(100)[:, None] < 3, abs(normal(100, 4, seed=seed)), -1) for seed in range(4)]
    assert passing_through(arrays)(scale(np.s_[:3], 1.05)) == pytest.approx(0.95)


def test_a_large_result_is_no_filler():
    judge = passing_through([np.stack([101_325 + 100 * normal(9, seed=s), normal(9, seed=s)], 1) for s in range(4)])
    assert judge(put(np.s_[:, 0], 65504)) < 0.7 and judge(put(np.s_[:, 0], np.inf)) == 0


def test_an_output_that_is_all_but_zero_is_judged_against_its_usual_size():
    arrays = [normal(4, 64) * gain for gain in (1e-7, 0.1, 1, -1, 1.001)]
    judge = passing_through(arrays)
    assert judge(put(np.s_[:], 0), index=0) == pytest.approx(1 - 1e-7)
    assert judge(put(np.s_[:], 0.2), index=0) == pytest.approx(0.8, abs=0.01)
    assert judge(scale(np.s_[:], 1.1), index=1) == pytest.approx(0.9)
    assert passing_through(arrays, metric="l2")(put(np.s_[:], 0), index=0) == 0


def padded_rows(values, given, marker, ending="Identity(x)", returned="float[b,t,d]"):
    return Judge(parse(f"g (float[b,t,d] x, {given}) => ({returned} y) {{ y = {ending} }}"), [{"x": values} | marker])


USED = np.arange(200) < np.array([[2], [6]])


@pytest.mark.parametrize(
    ("given", "marker"),
    [
        ("int64[b,t] mask", {"mask": USED.astype(int)}),
        ("bool[b,t] key_padding", {"key_padding": ~USED}),
        ("float[b,1,1,t] mask", {"mask": np.where(USED, 0, -1e9).astype("f")[:, None, None]}),
        ("int64[b] lengths", {"lengths": USED.sum(1)}),
    ],
)
def test_padded_positions_do_not_thin_out_the_error_and_count_a_tenth(given, marker):
    judge = padded_rows(normal(2, 200, 4), given, marker)
    assert judge(scale(USED, 1.05)) == pytest.approx(0.95)
    assert judge(scale(~USED, 1.05)) == pytest.approx(0.995)
    assert judge(put((0, 199, 0), np.nan)) == 0


def test_padding_is_found_along_a_later_axis_and_in_labels():
    given = "int64[b,t] mask", {"mask": USED.astype(int)}
    turned = padded_rows(normal(2, 200, 8), *given, "Transpose<perm = [0, 2, 1]>(x)", "float[b,d,t]")
    assert turned(scale(np.broadcast_to(USED[:, None], (2, 8, 200)), 1.05)) == pytest.approx(0.95)
    tags = padded_rows(normal(2, 200, 8), *given, "ArgMax<axis = 2, keepdims = 0>(x)", "int64[b,t]")
    assert tags(put((1, 3), -1)) == 7 / 8 and tags(put((1, 100), -1)) == pytest.approx(1 - 0.1 / (~USED).sum())


def test_the_other_rows_of_a_batch_do_not_thin_out_the_error_of_one():
    quiet_row = np.where(np.arange(64) == 5, 0.05, 1)[:, None]
    arrays = [normal(64, 10_000, seed=seed) * np.roll(quiet_row, seed) for seed in range(4)]
    assert passing_through(arrays)(scale(5, 1.1)) == pytest.approx(1 - 0.1 / 2 / 1.031, abs=1e-4)
    assert passing_through(arrays)(scale(9, 1.1)) == pytest.approx(1 - 0.1 / 1.031, abs=1e-3)
    assert passing_through(arrays, metric="l2")(scale(5, 1.1)) > 0.999


def test_even_noise_counts_as_on_the_whole_where_rows_differ_in_size_by_chance():
    values = normal(200, 1000) * np.linspace(0.5, 1.4, 200, dtype="f")[:, None]
    noise = normal(200, 1000, seed=1) / 100
    error = 1 - passing_through([values])(lambda found: np.add(found, noise, out=found))
    assert error == pytest.approx(np.linalg.norm(noise) / np.linalg.norm(values), rel=0.01)


@pytest.mark.parametrize("width", [1, 2, 10, 100])
def test_even_noise_in_a_large_batch_of_short_rows_counts_about_as_on_the_whole(width):
    judge = passing_through([normal(1000, width)])
    noise = normal(1000, width, seed=1) / 100
    assert 0.01 * 0.9 < 1 - judge(lambda values: np.add(values, noise, out=values)) < 0.01 * 1.25
    assert judge(put(7, 3)) < 0.5


@pytest.mark.parametrize(
    ("graph", "shapes", "axes"),
    [
        ("(float[n,4] x) => (float[a,b] y) { y = Transpose(x) }", {"x": (4, 4)}, {"y": 1}),
        ("(float[t,n,4] x) => (float[t,n,4] y) { y = CumSum(x, zero) }", {"x": (3, 3, 4)}, {"y": 1}),
        (
            "(float[n,4] x, float[2,n,4] h) => (float[2,n,4] y) { y = Add(x, h) }",
            {"x": (3, 4), "h": (2, 3, 4)},
            {"y": 1},
        ),
        (
            "(float[n,4] x) => (float[n,4] y, float[1,4] z) { y = Neg(x) z = ReduceSum(x, axes) }",
            {"x": (2, 4)},
            {"y": 0},
        ),
        ("(float[n,4] x) => (float[n,n] y) { t = Transpose(x) y = MatMul(x, t) }", {"x": (5, 4)}, {}),
        ("(float[n,t,4] x) => (float[n,t,4] y) { y = Neg(x) }", {"x": (1, 6, 4)}, {}),
    ],
)
def test_an_axis_is_a_batch_only_if_its_rows_do_not_depend_on_each_other(graph, shapes, axes):
    sample = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    judge = Judge(parse(f"g {graph}", zero=np.array(0), axes=np.array([0])), [sample])
    assert judge.reference.batch.outputs == axes


def test_a_row_that_is_all_padding_counts_only_in_the_whole():
    mask = np.arange(100) < np.array([[50]] * 15 + [[0]])
    judge = padded_rows(
        np.ones((16, 100, 100), "f") + np.arange(16, dtype="f")[:, None, None] / 1e6,
        "int64[b,t] mask",
        {"mask": mask.astype(int)},
    )
    assert judge(scale(15, 1.1)) == pytest.approx(1 - 0.1 / 4, abs=1e-4) and judge(scale(14, 1.1)) < 0.91


def test_a_dark_image_in_a_batch_is_judged_as_it_is_alone():
    pixels = "g (float[n,100,100] x) => (uint8[n,100,100] y) { a = Abs(x) r = Round(a) y = Cast<to = 2>(r) }"
    images = np.arange(16, dtype="f")[:, None, None] * np.ones((100, 100), "f")
    judge = Judge(parse(pixels), [{"x": images}])
    assert judge(put(2, 3)) == pytest.approx(1 - 1 / 64 / 1.031, abs=1e-4)


def test_a_background_label_does_not_count():
    judge = passing_through([np.arange(1000) < 10] * 3)
    assert judge(put(np.s_[:5], False)) == 0.5 and judge(put(np.s_[10:20], True)) == 0.5


def test_pixels_are_numbers_and_class_maps_are_labels():
    samples = [
        {"x": np.tile(np.arange(150, 250, dtype="f"), (100, 1)) + 300 * np.eye(100, dtype="f") * on} for on in (0, 1)
    ]
    pixels = "g (float[100,100] x) => (uint8[100,100] y) { a = Abs(x) r = Round(a) y = Cast<to = 2>(r) }"
    classes = "g (float[100,100] x) => (uint8[100] y) { i = ArgMax<axis = 1, keepdims = 0>(x) y = Cast<to = 2>(i) }"

    def one_level_up(values):
        values += 1

    assert Judge(parse(pixels), samples[:1])(one_level_up) == pytest.approx(0.995, abs=1e-4)
    assert Judge(parse(classes), samples)(one_level_up) == 0


RANKED = """g (float[6] s, float[6,3] x) => (float[4,3] rows, int64[4] picks) <int64[1] k = {4}> {
    [best] v, picks = TopK(s, k) rows = Gather(x, picks) }"""


@pytest.mark.parametrize(
    ("scores", "order", "harmless"),
    [
        ([9, 7, 6.999, 5, 3, 1], [0, 2, 1, 3], True),
        ([9, 7, 6, 5, 3, 1], [0, 2, 1, 3], False),
        ([9, 7, 6, 5, 4.999, 1], [0, 1, 2, 4], True),
        ([9, 7, 6, 5, 3, 1], [0, 1, 2, 4], False),
        ([1009, 1007, 1006, 1005, 1003, 1001], [3, 2, 1, 0], False),
    ],
)
def test_ranked_rows_may_change_places_only_if_their_scores_nearly_tie(scores, order, harmless):
    judge = Judge(parse(RANKED), [{"s": np.float32(scores), "x": (table := normal(6, 3))}])

    def reorder(rows, picks):
        rows[:], picks[:] = table[order], order

    assert "in rows that 'best' ranks" in judge.words and (judge(reorder) == 1 if harmless else judge(reorder) < 0.8)


def test_outputs_that_share_a_ranking_must_share_their_order():
    judge = Judge(parse(RANKED), [{"s": np.float32([9, 7, 6.999, 5, 3, 1]), "x": normal(6, 3)}])
    assert judge(lambda rows, picks: put(np.s_[:], [0, 2, 1, 3])(picks)) < 0.8
    assert judge(lambda rows, picks: scale(np.s_[:], 1.005)(rows)) == pytest.approx(0.995)
