import numpy as np
import pytest

from normcheck.execute.pairs import take_turns


def test_turns_cancel_a_drifting_machine_and_its_bursts():
    random, order = np.random.default_rng(0), []

    def side(name, ms):
        def block():
            order.append(name)
            return ms * (1 + len(order) / 200) * (3 if random.random() < 0.15 else 1)

        return block

    pair = take_turns(side("base", 10), side("candidate", 11), 200, lambda: len(order))
    assert pair.ratio == pytest.approx(1.1, rel=0.005)
    firsts = order[::2][-80:]
    assert firsts.count("base") == 40
    assert firsts[::2] != firsts[:1] * 40
