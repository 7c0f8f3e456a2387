"""Properties of the rolling order, over seeded shapes of corpus: even, uneven and degenerate."""

import itertools
import math

import numpy as np
import pytest

from patchmill.pipeline.sampling.dealing import RollingDealer, Stock


def dealer(counts, hand, window, seed=0):
    return RollingDealer(Stock("things", 10 + 2 * np.arange(len(counts)), np.array(counts), hand), seed, window)


def shards_of(dealt, things):
    return np.repeat(dealt.stock.shards, dealt.stock.counts)[things]


def epoch_of(dealt, epoch):
    steps = math.ceil(dealt.stock.counts.sum() / dealt.stock.hand)
    return [dealt.deal(step) for step in range(epoch * steps, (epoch + 1) * steps)]


def random_dealers(count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        counts = rng.choice([1, 2, 3, 7, 20, 21][rng.integers(6) :], rng.integers(1, 13))
        hand = min(int(rng.choice([1, 2, 3, 5, 8, 13, 30, 500])), int(counts.sum()))
        yield dealer(counts, hand, int(rng.integers(1, len(counts) + 2)), seed)


def test_each_thing_comes_once_an_epoch_from_shards_in_the_window():
    for dealt in random_dealers(150):
        total, steps = dealt.stock.counts.sum(), itertools.count()
        for epoch in range(2):
            hands = epoch_of(dealt, epoch)
            assert sorted(np.concatenate(hands)[:total]) == list(range(total))
            for hand, step in zip(hands, steps, strict=False):
                needs, upcoming = dealt.needs(step), list(dealt.upcoming(step))
                assert len(set(hand)) == dealt.stock.hand
                assert set(shards_of(dealt, hand)) <= set(needs)
                assert len(needs) <= dealt.span
                assert upcoming[: len(needs)] == needs and set(upcoming) == set(dealt.stock.shards)


def test_a_shard_enters_the_window_once_an_epoch():
    for dealt in random_dealers(60):
        windows = [set(dealt.needs(step)) for step in range(len(epoch_of(dealt, 0)))]
        entries = [shard for before, now in itertools.pairwise([set(), *windows]) for shard in now - before]
        assert sorted(entries) == dealt.stock.shards.tolist()


def test_a_hand_depends_on_the_seed_and_the_step_but_not_on_earlier_hands():
    counts, steps = [9, 30, 4, 30, 17, 30], [10**12, 40, 3, 41, 0, 10**12 - 1]
    used = dealer(counts, 8, 3)
    hands = {step: used.deal(step).tolist() for step in sorted(steps)}
    assert all(dealer(counts, 8, 3).deal(step).tolist() == hands[step] for step in steps)
    assert all(dealer(counts, 8, 3, seed=1).deal(step).tolist() != hands[step] for step in steps)


def test_the_order_is_the_one_that_stored_runs_were_drawn_in():
    hands = [hand.tolist() for hand in epoch_of(dealer([4, 3, 5, 2], 4, 2), 1)]
    assert hands == [[3, 12, 2, 0], [1, 4, 13, 5], [7, 11, 8, 9], [6, 10, 8, 9]]


@pytest.mark.parametrize("window", [2, 4, 8])
def test_things_mix_with_a_whole_window_and_in_time_with_every_shard(window):
    dealt = dealer([96] * 16, 48, window)
    assert dealt.span == window + 1
    epochs = [[set(shards_of(dealt, hand)) for hand in epoch_of(dealt, epoch)] for epoch in range(60)]
    sizes = [len(shards) for hands in epochs for shards in hands]
    assert min(sizes) >= 2 and np.median(sizes) == window
    met = {pair for hands in epochs for shards in hands for pair in itertools.combinations(sorted(shards), 2)}
    assert len(met) == 16 * 15 // 2
    # It rolls: a shard's company changes while it is in the window.
    company = [set().union(*(shards for shards in epochs[0] if shard in shards)) for shard in dealt.stock.shards]
    assert max(map(len, company)) >= 2 * window - 1


def test_neighbours_in_a_shard_meet_no_more_often_than_others_in_it():
    dealt = dealer([40] * 6, 12, 3)
    together = np.zeros((240, 240))
    for hand in itertools.chain.from_iterable(epoch_of(dealt, epoch) for epoch in range(200)):
        together[np.ix_(hand, hand)] += 1
    by_distance = [together[:40, :40].diagonal(distance).mean() for distance in range(1, 7)]
    assert max(by_distance) < 1.2 * min(by_distance)


def test_one_small_shard_does_not_widen_the_span():
    assert dealer([960] * 57 + [3], 384, 8).span == 9
