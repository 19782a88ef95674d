"""The padded samples are inputs that a tokenizer or a batcher could make."""

import numpy as np

from mpsearch.data.padding import Padding
from mpsearch.records.signature import InputSpec


def padded(label, tested=None, **sample):
    sample = {name: np.array(values) for name, values in sample.items()}
    specs = [
        InputSpec(
            name,
            a.dtype,
            a.shape,
            table_rows=200 if name in ("ids", "positions") else None,
            padding_id=tested if name == "ids" else None,
        )
        for name, a in sample.items()
    ]
    found = next(item for item in Padding(specs, [sample]).variants(sample) if label in item.label)
    return {name: array.tolist() for name, array in found.sample.items()}


def padded_left(**sample):
    return padded("left", **sample)


def test_left_padding_moves_text_to_the_end_with_its_first_and_last_token():
    found = padded_left(
        ids=[[101, 5, 6, 7, 8, 9, 10, 102], [101, 5, 102, 0, 0, 0, 0, 0]],
        mask=[[1] * 8, [1, 1, 1, 0, 0, 0, 0, 0]],
        positions=[range(8), range(8)],
    )
    assert found["mask"] == [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1, 1]]
    assert found["ids"][0] == [0, 0, 0, 0, 101, 5, 6, 102] and found["ids"][1] == [0, 0, 0, 0, 0, 101, 5, 102]
    assert found["positions"][1][5:] == [0, 1, 2]


def test_left_padding_only_masks_where_the_mask_covers_a_cache_too():
    assert padded_left(ids=[[7, 9]], mask=[[1] * 6]) == {"ids": [[7, 9]], "mask": [[0, 0, 0, 1, 1, 1]]}


def test_padded_positions_hold_the_id_that_the_samples_pad_with():
    sample = {"ids": [[0, 9, 5, 2, 1, 1]], "mask": [[1, 1, 1, 1, 0, 0]]}
    assert padded("all but one", **sample)["ids"] == [[0, 1, 1, 1, 1, 1]]
    assert padded("left", **sample)["ids"] == [[1, 1, 1, 0, 9, 2]]
    assert padded("all padding", **sample)["ids"] == [[1] * 6]


def test_samples_without_padding_get_id_0_and_keep_their_positions():
    found = padded("all but one", ids=[[101, 9, 5, 102]], positions=[[2, 3, 4, 5]], mask=[[1] * 4])
    assert found == {"ids": [[101, 0, 0, 0]], "positions": [[2, 3, 4, 5]], "mask": [[1, 0, 0, 0]]}


def test_ids_stay_where_the_samples_mask_several():
    assert padded("all but one", ids=[[101, 9, 5, 7]], mask=[[1, 1, 0, 0]])["ids"] == [[101, 9, 5, 7]]


def test_the_pad_token_follows_an_additive_mask_with_more_axes():
    assert padded("all but one", ids=[[9, 5, 7, 1]], mask=[[[[0, 0, 0, -1e9]]]])["ids"] == [[9, 1, 1, 1]]


def test_the_pad_token_follows_lengths():
    assert padded("all but one", ids=[[9, 5, 7], [4, 8, 1]], lengths=[3, 2])["ids"] == [[9, 1, 1], [4, 1, 1]]
    assert padded("all but one", ids=[[9, 4], [5, 8], [7, 1]], lengths=[3, 2])["ids"] == [[9, 4], [1, 1], [1, 1]]


def test_ids_that_the_graph_tests_for_padding_are_padded_along_with_their_mask():
    sample = {"tested": 1, "ids": [[0, 9, 5, 7, 8, 2]], "mask": [[1] * 6]}
    assert padded_left(**sample) == {"ids": [[1, 1, 1, 0, 9, 2]], "mask": [[0, 0, 0, 1, 1, 1]]}
    assert padded("all padding", **sample) == {"ids": [[1] * 6], "mask": [[0] * 6]}
    assert padded("keeps its words", **sample) == {"ids": sample["ids"], "mask": [[0] * 6]}


TEXTS = {"ids": [[101, 9, 5, 6, 7, 102], [101, 8, 102, 1, 1, 1]], "mask": [[1] * 6, [1, 1, 1, 0, 0, 0]]}


def test_texts_that_end_in_a_marker_keep_it_when_they_are_cut():
    assert padded("2 tokens", **TEXTS)["ids"] == [[101, 102, 1, 1, 1, 1]] * 2
    assert padded("3 tokens", **TEXTS, positions=[range(6)] * 2) == {
        "ids": [[101, 5, 102, 1, 1, 1], [101, 8, 102, 1, 1, 1]],
        "mask": [[1, 1, 1, 0, 0, 0]] * 2,
        "positions": [[*range(6)]] * 2,
    }


def test_a_cut_text_follows_lengths_and_ids_that_are_their_own_mask():
    wanted = [[101, 102, 1, 1, 1, 1]] * 2
    assert padded("2 tokens", ids=TEXTS["ids"], lengths=[6, 3]) == {"ids": wanted, "lengths": [2, 2]}
    assert np.transpose(padded("2 tokens", ids=np.transpose(TEXTS["ids"]), lengths=[6, 3])["ids"]).tolist() == wanted
    assert padded("2 tokens", tested=1, ids=TEXTS["ids"])["ids"] == wanted


def test_texts_with_no_end_marker_are_cut_to_one_token():
    assert padded("all but one", ids=[[9, 5, 7], [4, 8, 3]], mask=[[1] * 3] * 2)["ids"] == [[9, 0, 0], [4, 0, 0]]


def test_a_decoder_whose_mask_covers_a_cache_in_some_samples_gets_no_short_texts():
    step = {"ids": np.array([[102], [102]]), "mask": np.ones((2, 6), int)}
    specs = [InputSpec("ids", np.dtype(int), ("b", "n"), table_rows=200), InputSpec("mask", np.dtype(int), ("b", "t"))]
    padding = Padding(specs, [{name: np.array(values) for name, values in TEXTS.items()}, step])
    assert next(padding.variants(step)).sample["mask"].tolist() == [[1, 0, 0, 0, 0, 0]] * 2


def test_a_scalar_length_stays_an_array_since_no_runtime_takes_anything_else():
    sample = {"x": np.ones((1, 9, 2), "f"), "length": np.array(9)}
    specs = [InputSpec(name, array.dtype, array.shape) for name, array in sample.items()]
    length = next(Padding(specs, [sample]).variants(sample)).sample["length"]
    assert isinstance(length, np.ndarray) and (length.shape, length.dtype, length) == ((), sample["length"].dtype, 1)
