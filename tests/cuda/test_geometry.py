import itertools
import random

from tools import emulator


def test_a_windows_queries_are_the_inverse_of_its_keys():
    window = emulator.controls().window
    cut = [(*reach, 1, False) for reach in itertools.product(range(4), repeat=2)]
    shifted = [(k // 2, (k - 1) // 2, s, True) for k in range(1, 9) for s in range(1, k + 1)]
    for rule, causal, members in itertools.product(cut + shifted, (False, True), range(1, 21)):
        keys, queries = zip(
            *(window(*rule, causal, i, members) for i in range(members)), strict=True
        )
        for j in range(members):
            want = [i for i in range(members) if j in range(*keys[i])]
            assert list(range(*queries[j])) == want, (rule, causal, members, j)


def test_the_largest_windows_and_groups_overflow_nothing():
    window, most = emulator.controls().window, 2**31 - 1
    for shifts, rank in itertools.product((False, True), (0, 2**30, most - 1)):
        assert window(most, most, 1, shifts, False, rank, most) == ((0, most), (0, most))
        assert window(most, most, 1, shifts, True, rank, most) == ((0, rank + 1), (rank, most))
    last = (most - 2**30 - 1, most), (2**30 + 1, most)
    assert window(2**29, 2**29, 2**30 + 1, True, False, most - 1, most) == last


def test_a_prepared_divisor_is_exact():
    rng, most = random.Random(0), 2**31 - 1
    edges = [2**bits + step for bits in range(1, 31) for step in (-1, 0, 1)]
    for d in [*range(1, 200), *edges, most, *(rng.randrange(1, most) for _ in range(500))]:
        for n in (0, d - 1, d, most // d * d - 1, most // d * d, most, rng.randrange(most)):
            assert emulator.controls().divide(n, d) == n // d
