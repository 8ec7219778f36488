import itertools

from tests import emulator


def test_query_ranks_is_the_inverse_of_key_ranks():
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
