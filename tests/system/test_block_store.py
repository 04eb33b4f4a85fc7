import os
import random
import shutil
from typing import NamedTuple

import filelock
import pytest

from kvchat.system import block_store
from kvchat.system.block_store import BlockStore, Name, wait_for_writes


class Plain(NamedTuple):
    nbytes: int = 100

    def sealed(self):
        return bytes(self.nbytes)


@pytest.fixture
def folder(home):
    return home / "cache/prompts/v1/blocks"


def use(budget, text, length, at):
    """As a new process would."""
    store = BlockStore(budget)
    names = [Name(text, place) for place in range(length)]
    store.keep(list(filter(store.has, names)), {name: Plain() for name in names if not store.has(name)}, at * 10**9)
    wait_for_writes()


def lengths(folder):
    """Of each text, which must have no gap."""
    places = {}
    for name in os.listdir(folder):
        text, place = name.split("-")
        places.setdefault(text, []).append(int(place))
    assert all(sorted(each) == list(range(len(each))) for each in places.values())
    return {text: len(each) for text, each in places.items()}


def test_the_least_recently_used_text_goes_first_from_its_tail(folder):
    use(3000, "a", 12, at=1)
    use(3000, "b", 12, at=2)
    use(3000, "a", 12, at=3)
    use(3000, "c", 10, at=4)
    found = lengths(folder)
    assert (found["a"], found["c"]) == (12, 10) and 4 <= found["b"] <= 8


def test_a_text_over_the_budget_keeps_its_head(folder):
    use(1000, "a", 5, at=1)
    use(1000, "b", 30, at=2)
    assert lengths(folder) == {"b": 10}


@pytest.mark.parametrize("seed", range(3))
def test_the_budget_holds_whatever_happens_to_the_ledger(folder, seed):
    chance = random.Random(seed)
    for step in range(1, 40):
        budget = chance.choice([1500, 3000])
        use(budget, chance.choice("abcdef"), chance.randint(1, 20), at=step)
        assert 0 < sum(lengths(folder).values()) * 100 <= budget
        ledger = folder.parent / "ledger"
        ledger.write_bytes(chance.choice([b"", bytes(8) + ledger.read_bytes()[8:], *[ledger.read_bytes()] * 2]))


def test_the_folder_is_not_listed_while_there_is_room(folder, monkeypatch):
    use(10_000, "a", 10, at=1)
    monkeypatch.delattr(BlockStore, "_listing")
    use(10_000, "b", 10, at=2)
    assert lengths(folder) == {"a": 10, "b": 10}


def test_it_takes_at_most_a_quarter_of_the_free_disk(folder, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=5000 - 100 * len(os.listdir(folder))))
    use(10_000, "a", 30, at=1)
    assert lengths(folder) == {"a": 10}


def test_blocks_give_way_to_conversations(folder, home):
    use(2000, "a", 20, at=1)
    BlockStore(2000).make_room(1000)
    assert lengths(folder)["a"] <= 10
    (home / "data/conversations").mkdir(parents=True)
    (home / "data/conversations/chat.safetensors").write_bytes(bytes(1500))
    use(2000, "b", 20, at=2)
    assert lengths(folder) == {"b": 5}


def test_a_suspended_writer_holds_nobody_up_for_long(folder, monkeypatch, caplog):
    use(2000, "a", 1, at=1)
    monkeypatch.setattr(block_store, "LOCK_WAIT_S", 0.01)
    with filelock.FileLock(folder.parent / "lock"):
        use(2000, "b", 1, at=2)
    assert lengths(folder) == {"a": 1} and "Cannot keep" in caplog.text
