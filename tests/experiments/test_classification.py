import numpy as np
import pytest

from dsbo_jax.experiments import classification


def test_wide_file_stays_sparse(tmp_path):
    (path := tmp_path / "wide").write_text("".join(f"{n % 2} 1:{n} 2000000:4\n" for n in range(40)))
    features = classification.load(path).training.features.toarray()
    assert features.max(axis=0).tolist() == [1, 1, 1]
    _, data, names = classification.read_source(path, None, None, {}, demo=None)
    rows, scaling = classification.standardize_data(data, "", seed=0)
    assert names.features[scaling.columns].tolist() == [1, 2_000_000]
    expected = classification.split_data(data, "", seed=0)[2].features[:, scaling.columns].toarray()
    actual = rows.test.features.toarray() * scaling.scales + scaling.offsets
    np.testing.assert_allclose(actual, expected)


def test_splits_are_disjoint_stratified_and_scaled_by_the_training_rows(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("".join(f"{row**2},{'yes' if row % 5 else 'no'}\n" for row in range(40)))
    _, *splits, _ = classification.load(path)
    assert [len(split.labels) for split in splits] == [20, 10, 10]
    assert [np.mean(split.labels > 0) for split in splits] == [0.8] * 3
    assert len(np.unique(np.concatenate([split.features[:, 0] for split in splits]))) == 40
    training = splits[0].features[:, 0]
    assert (training.mean(), training.std()) == pytest.approx((0, 1))
