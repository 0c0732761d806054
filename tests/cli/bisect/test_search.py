import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradharness.cli.bisect.search import Judgement, NoFlip, find_flip

JUDGEMENTS = {
    "p": Judgement("passes", checks=frozenset({"host_read", "error"})),
    "f": Judgement("fails", "a read", frozenset({"host_read"})),
    "s": Judgement("skipped", "cannot be installed"),
    "e": Judgement("fails", "a TypeError", frozenset({"error"})),
    "u": Judgement("passes", "without guards", frozenset({"error"})),
}


def search(states):
    tried = []

    def judge(point):
        tried.append(point)
        return JUDGEMENTS[states[int(point)]]

    flip = find_flip([str(i) for i in range(len(states))], judge, lambda *_: None)
    assert len(tried) == len(set(tried))
    return flip, tried


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("pfseu", max_size=40), st.sampled_from(["pf", "fp"]))
def test_what_it_names_is_a_flip_with_nothing_judgeable_between(middle, ends):
    states = ends[0] + middle + ends[1]
    flip, _ = search(states)
    before, after = int(flip.before), int(flip.after)
    assert (states[before] + states[after], flip.broke) == (ends, ends == "pf")
    assert set(states[before + 1 : after]) <= set("seu")
    assert len(flip.skipped) == after - before - 1


@pytest.mark.parametrize("first_bad", [1, 300, 1024])
def test_it_takes_logarithmically_many_steps(first_bad):
    flip, tried = search("p" * first_bad + "f" * (1025 - first_bad))
    assert (flip.after, len(tried)) == (str(first_bad), 2 + 10)


def test_an_end_that_cannot_be_judged_gives_way_to_its_neighbour():
    flip, _ = search("ssppffs")
    assert (flip.before, flip.after) == ("3", "4")


@pytest.mark.parametrize(
    ("states", "complaint"),
    [
        ("pfp", "no flip: the case passes at 0, and passes at 2"),
        ("ff", r"no flip: the case fails \(a read\)"),
        ("sss", "cannot judge 0.*cannot be installed"),
        ("pss", "cannot judge 2"),
        ("ssf", "only 2 can be judged"),
        ("uf", "host_read cannot be checked here"),
    ],
)
def test_it_names_no_flip_that_it_has_not_seen(states, complaint):
    with pytest.raises(NoFlip, match=complaint):
        search(states)
