"""The secure sum alone, among three threads, with stores that fail or lie."""

import collections
import itertools
import shutil
from unittest import mock

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from scipy import stats

import tff_clientdp as cdp
from tff_clientdp.privacy.mechanisms.sites import Request, Sites, SiteSums
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, TRAINING
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.sites.journal import Journal
from tff_clientdp.sites.keys import read_secret
from tff_clientdp.sites.protocol import Fault, Masks, Message, signed
from tff_clientdp.sites.store import Store

TOTALS = [3, 6, 9]
# The greeting and the start come before the first sum.
SECOND_SUM = 3


def steps_posted(group, name):
    return sorted(int(path.parent.name) for path in group.exchange.glob(f"*/{group.file_of(name)}"))


def message_at(group, step, name):
    return (group.exchange / f"{step:06}" / group.file_of(name)).read_bytes()


def test_every_site_gets_the_totals_for_eight_bytes_a_value(group):
    assert group.each(lambda name: group.add_up(name, size=1000)) == dict.fromkeys("abc", TOTALS)
    assert 8000 < len(message_at(group, SECOND_SUM, "a")) < 8000 + 160


class Killed(Exception):
    pass


class Dying(Store):
    """Kills its site in this step, just before or after it posts."""

    def __init__(self, group, posted, at=None, is_after=False):
        super().__init__(str(group.exchange))
        self._posted, self._at, self._is_after = posted, at, is_after

    def write(self, step, name, content):
        is_due = step == self._at
        if is_due and not self._is_after:
            raise Killed
        self._posted[step, name].add(content)
        super().write(step, name, content)
        if is_due:
            raise Killed


@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize("step", range(5))
def test_a_site_that_is_killed_at_any_step_sends_no_share_in_two_forms(group, step, is_after):
    posted = collections.defaultdict(set)

    def job(name):
        if name == "b":
            with pytest.raises(Killed):
                group.add_up(name, store=Dying(group, posted, step, is_after))
            # It draws fresh noise, which may serve only for the steps that it hasn't begun.
            return group.add_up(name, store=Dying(group, posted), fresh=100)
        return group.add_up(name, store=Dying(group, posted))

    expected = [total + 100 * (n + 2 > step) for n, total in enumerate(TOTALS)]
    assert group.each(job) == dict.fromkeys("abc", expected)
    assert len(posted) == 15 and {len(forms) for forms in posted.values()} == {1}


def test_the_sites_outlast_a_store_that_fails_and_loses_messages(group):
    class Flaky(Store):
        calls, lost = itertools.count(), set()

        def names(self, step):
            if step > 1 and next(self.calls) % 3 == 0:
                raise OSError("down")
            return super().names(step)

        def write(self, step, name, content):
            if step < 2 or (step, name) in self.lost:
                super().write(step, name, content)
            self.lost.add((step, name))

    found = group.each(lambda name: group.add_up(name, store=Flaky(str(group.exchange))))
    assert found == dict.fromkeys("abc", TOTALS)


def test_a_folder_that_appears_while_it_is_listed_is_empty(tmp_path):
    store = Store(str(tmp_path))
    store._files = mock.Mock(get_file_info=mock.Mock(side_effect=FileNotFoundError))
    assert store.names(1) == set()


def lying(group, shown):
    """Returns a store that shows something else for the second sum of site b."""

    class Lying(Store):
        def read(self, step, name, most):
            content = super().read(step, name, most)
            return shown(content) if (step, name) == (SECOND_SUM, group.file_of("b")) else content

    return Lying(str(group.exchange))


def signed_again(group, content, **changes):
    message = msgspec.structs.replace(msgspec.msgpack.decode(content[64:], type=Message), **changes)
    return signed(read_secret(group.root / "b"), message)


LIES = {
    "was changed": lambda group, content: content[:-1] + bytes([content[-1] ^ 1]),
    "isn't signed": lambda group, content: message_at(group, SECOND_SUM - 1, "c"),
    "replayed or out of order": lambda group, content: message_at(group, SECOND_SUM - 1, "b"),
    "from another run": lambda group, content: signed_again(group, content, history=bytes(32)),
    "another request": lambda group, content: signed_again(group, content, request=b"more"),
}


@pytest.mark.parametrize("victims", ["abc", "a"])
@pytest.mark.parametrize("cause", LIES)
def test_a_lie_stops_every_site_with_its_cause(group, cause, victims):
    store = lying(group, lambda content: LIES[cause](group, content))
    found = group.each(lambda name: group.add_up(name, store=store if name in victims else None))
    assert all(isinstance(each, cdp.InputError) and cause in str(each) for each in found.values())
    assert steps_posted(group, "a")[-1] == SECOND_SUM
    # Once the store is honest again, they go on, in whatever order they start.
    with pytest.raises(cdp.InputError, match="Waiting for"):
        group.add_up("c", patience=0.05)
    assert group.each(group.add_up) == dict.fromkeys("abc", TOTALS)


def test_sites_that_are_shown_different_shares_stop_at_the_next_step(group):
    store = lying(group, lambda content: signed_again(group, content, payload=bytes(32)))
    found = group.each(lambda name: group.add_up(name, 4, store=store if name == "a" else None))
    assert all("shown the sites different ones" in str(each) for each in found.values())
    assert {steps_posted(group, name)[-1] for name in "abc"} == {SECOND_SUM + 1}


def test_where_a_message_is_dropped_the_sites_wait_and_name_it(group):
    class Hiding(Store):
        def names(self, step):
            return super().names(step) - ({group.file_of("b")} if step == SECOND_SUM else set())

    found = group.each(lambda n: group.add_up(n, store=Hiding(str(group.exchange)), patience=1))
    assert all("Waiting for b in step 3, sum 1" in str(each) for each in found.values())
    assert group.each(group.add_up) == dict.fromkeys("abc", TOTALS)


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"plan": True}, "has the plan"),
        ({"version": "2"}, "runs version"),
        ({"header": {"years": "present"}}, "the column 'years' is"),
        ({"has_budget": False}, "b has too little left"),
    ],
)
def test_all_learn_of_a_disagreement_before_any_share_is_posted(group, odd, cause):
    odd = {"plan": group.new_plan("other.json", {"epsilon": 8})} if "plan" in odd else odd
    found = group.each(lambda name: group.add_up(name, **odd if name == "b" else {}))
    assert all(cause in str(each) and "nothing was spent" in str(each) for each in found.values())
    assert [path.name for path in group.exchange.iterdir()] == ["000000"]
    with pytest.raises(cdp.InputError, match="Waiting for a, c in step 1"):
        group.add_up("b", patience=0.1)
    assert group.each(group.add_up) == dict.fromkeys("abc", TOTALS)


def test_an_unknown_key_is_refused_and_the_others_are_told(group):
    cdp.site_key(group.root / "stranger")
    with pytest.raises(cdp.InputError, match="not among the plan's"):
        cdp.site_join(group.root / "plan.json", "b.csv", key=group.root / "stranger", out="run")
    with pytest.raises(cdp.InputError, match=r"Waiting for b, c .* isn't in the plan has tried"):
        group.add_up("a", patience=0.1)


def test_an_old_copy_or_a_new_folder_does_not_answer_again(group):
    group.each(lambda name: group.add_up(name, steps=1))
    shutil.copytree(group.root / "run-a", group.root / "copy")
    group.each(group.add_up)
    before = message_at(group, SECOND_SUM, "a")
    shutil.rmtree(group.root / "run-a")
    with pytest.raises(cdp.InputError, match="already joined"):
        group.add_up("a")
    shutil.copytree(group.root / "copy", group.root / "run-a", dirs_exist_ok=True)
    with pytest.raises(Fault, match="old copy"):
        group.add_up("a", fresh=5)
    assert message_at(group, SECOND_SUM, "a") == before


def test_a_site_keeps_its_own_total_and_one_answer_for_each_request(group):
    whole, nothing = group.plan.capacity, np.zeros(1, np.uint64)

    def job(name):
        with group.member(name) as member:
            for label, clients in enumerate([EVERYONE, TRAINING, HELD_OUT]):
                member.total(Request(str(label), clients, 0.499 * whole, 1), nothing)
            with pytest.raises(cdp.InputError, match="would pass the plan's ε"):
                member.total(Request("more", TRAINING, 0.003 * whole, 1), nothing)
            with pytest.raises(cdp.InputError, match="already answered"):
                member.total(Request("0", EVERYONE, 0.001 * whole, 1), nothing)

    assert group.each(job) == dict.fromkeys("abc")
    assert steps_posted(group, "a") == [0, 1, 2, 3, 4]


def test_one_process_holds_a_journal_and_only_for_its_plan(group):
    group.each(group.add_up)
    with (
        Journal(group.root / "run-a", group.plan.hash),
        pytest.raises(cdp.InputError, match="another process"),
    ):
        Journal(group.root / "run-a", group.plan.hash)
    with pytest.raises(cdp.InputError, match="another plan"):
        Journal(group.root / "run-a", "other")
    assert (group.root / "run-a/private/site.db").stat().st_mode & 0o077 == 0


def masks_of(count, copied=None):
    secrets = [X25519PrivateKey.from_private_bytes(bytes([n + 1]) * 32) for n in range(count)]
    keys = [each.public_key().public_bytes_raw() for each in secrets]
    keys = [keys[(copied or {}).get(place, place)] for place in range(count)]
    return [Masks(own, place, keys) for place, own in enumerate(secrets)]


def looks_uniform(words):
    return stats.chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-4


def test_the_sum_of_fewer_than_all_shares_looks_uniform():
    share = np.arange(4000, dtype=np.uint64)
    posted = [np.frombuffer(each.applied(share, 2, b"h", b"r"), np.uint64) for each in masks_of(4)]
    for count in range(1, 5):
        for some in itertools.combinations(posted, count):
            assert looks_uniform(np.sum(some, axis=0, dtype=np.uint64)) == (count < 4)
    assert np.array_equal(np.sum(posted, axis=0, dtype=np.uint64), 4 * share)
    for other in [(3, b"h", b"r"), (2, b"H", b"r"), (2, b"h", b"R")]:
        assert looks_uniform(
            posted[0] - np.frombuffer(masks_of(4)[0].applied(share, *other), np.uint64)
        )


def test_a_site_that_copies_anothers_key_cancels_no_mask():
    masked = masks_of(3, copied={2: 0})[1].applied(np.zeros(4000, np.uint64), 2, b"h", b"r")
    assert looks_uniform(np.frombuffer(masked, np.uint64))


@pytest.mark.parametrize(("count", "colluders"), [(2, 1), (3, 1), (10, 4), (50, 1)])
def test_the_noise_is_the_plans_with_the_colluders_shares_taken_out(count, colluders):
    names, cost, bound, size = tuple(map(str, range(count))), 0.3, 5.0, 40_000

    def released(own, sums):
        secret, sites = Secret.from_seed(int(own or 99)), Sites(names, own)
        return SiteSums(secret, "", 1, EVERYONE, sites, colluders).release("", cost, sums, bound)

    shares = [released(name, np.full(size, 7.0)).values - 7 for name in names]
    honest, simulated = np.sum(shares[colluders:], axis=0), released(None, np.zeros(size))
    needed = bound / np.sqrt(cost)
    assert stats.kstest(honest / needed, "norm").pvalue > 1e-3
    assert stats.kstest(honest / (0.93 * needed), "norm").pvalue < 1e-3
    assert simulated.deviation == pytest.approx(needed * np.sqrt(count / (count - colluders)), 1e-5)
    for whole in (np.sum(shares, axis=0), simulated.values):
        assert whole.std() == pytest.approx(simulated.deviation, rel=0.015)
