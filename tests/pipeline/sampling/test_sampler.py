from collections import Counter

import numpy as np
import pytest
from training import make_corpus

from patchmill.ingest import PatchmillError
from patchmill.pipeline.sampling import chance
from patchmill.pipeline.sampling.sampler import Sampler

VIEWS = (1, 1, 2, 3, 4, 5, 9, 40) * 3 + (6,) * 5


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("sampler"), views=VIEWS, confusers=150, side=8)


def sampler(corpus, **changes):
    return Sampler(corpus, **{"identities": 5, "views": 4, "confusers": 40, "seed": 0} | changes)


def test_the_generator_is_splitmix64():
    assert chance.bits(0, 2).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_every_subset_of_views_is_equally_likely():
    subsets = Counter(map(frozenset, chance.choose(1, np.full(20_000, 5), 3).tolist()))
    assert len(subsets) == 10
    assert all(abs(count - 2000) < 160 for count in subsets.values())


@pytest.mark.parametrize("seed", range(3))
def test_an_epoch_draws_each_identity_once_and_fills_up_its_last_batch(corpus, seed):
    drawn = sampler(corpus, seed=seed)
    eligible = {n for n in corpus.identities() if corpus.views[n] >= 2}
    assert (len(eligible), drawn.steps_per_epoch) == (23, 5)
    epochs = [[drawn.draw(5 * epoch + turn).labels[:20:4].tolist() for turn in range(5)] for epoch in range(3)]
    for batches in epochs:
        assert all(len(set(batch)) == 5 for batch in batches)
        assert sorted([n for batch in batches for n in batch][:23]) == sorted(eligible)
    assert epochs[0] != epochs[1] != epochs[2]


def test_views_are_adjacent_and_distinct_where_there_are_enough_and_confusers_come_last(corpus):
    for step in range(30):
        samples, views, labels = sampler(corpus).draw(step)
        for identity, chosen in zip(labels[:20].reshape(5, 4), views[:20].reshape(5, 4), strict=True):
            (available,) = set(corpus.views[identity])
            counts = Counter(chosen.tolist())
            assert len(set(identity)) == 1
            assert len(counts) == min(4, available) and max(counts) < available
            assert max(counts.values()) - min(counts.values()) <= 1
        assert labels.tolist() == samples[:20].tolist() + [-1] * 40
        assert set(samples[20:]) <= set(corpus.confuser_blocks())
        assert len(set(zip(samples[20:], views[20:], strict=True))) == 40


def test_a_draw_depends_on_the_seed_and_the_step_but_not_on_earlier_draws(corpus):
    used = sampler(corpus)
    in_order = [np.stack(used.draw(step)) for step in range(12)]
    assert np.array_equal(sampler(corpus).draw(11), in_order[11])
    assert not np.array_equal(sampler(corpus, seed=1).draw(11), in_order[11])


def test_excluded_identities_are_never_drawn(corpus):
    excluded = sampler(corpus).pool[:7]
    drawn = sampler(corpus, exclude=excluded)
    assert not {label for step in range(12) for label in drawn.draw(step).labels} & set(excluded)


def test_a_small_corpus_gets_a_smaller_batch_and_a_warning(corpus, logged):
    assert len(sampler(corpus, identities=384, views=10, confusers=2048).draw(0).labels) == 23 * 10 + 150
    assert "a batch is 23 identities × 10 views + 150 confusers, smaller than the 384 × 10 + 2048" in logged()


def test_single_views_cannot_be_trained_on(tmp_path):
    with pytest.raises(PatchmillError, match="no identity with two views"):
        sampler(make_corpus(tmp_path, views=(1, 1, 1)))
