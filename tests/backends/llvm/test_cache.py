"""The disk cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from undertow.backends.llvm import cache

KEY = cache.key("kernel")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("UNDERTOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_keys_tell_their_parts_apart():
    assert cache.key("a", "b") == cache.key("a", "b")
    assert len({cache.key("a", "b"), cache.key("ab"), cache.key("ab", ""), cache.key()}) == 4


def test_the_fingerprint_follows_the_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "backends" / "llvm" / "cache.py"))
    seen = {cache._fingerprint()}
    for name, text in [("a.py", "1"), ("a.py", "12"), ("b.ll", "1")]:
        (tmp_path / name).write_text(text)
        seen.add(cache._fingerprint())
    assert len(seen) == 4


def test_a_key_holds_one_variant_for_each_meta(folder):
    assert cache.variants(KEY) == [] and cache.usage() == (folder, 0)
    cache.add(KEY, {"stride": [1]}, b"old")
    cache.add(KEY, {"stride": [1]}, b"one\n\0")
    cache.add(KEY, "two\nlines", b"")
    assert sorted(cache.variants(KEY), key=repr) == [
        ("two\nlines", b""),
        ({"stride": [1]}, b"one\n\0"),
    ]
    assert cache.variants(cache.key("other")) == []
    assert cache.usage().size == sum(path.stat().st_size for path in files(folder))


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_dropped_and_rebuilt(folder, damage):
    cache.add(KEY, 1, b"code")
    (path,) = files(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.variants(KEY) == [] and files(folder) == []
    cache.add(KEY, 1, b"code")
    assert cache.variants(KEY) == [(1, b"code")]


def test_an_entry_under_another_name_is_not_believed(folder):
    cache.add(KEY, 1, b"code")
    (path,) = files(folder)
    other = KEY[:2] + "0" * 30
    shutil.copy(path, path.with_name(path.name.replace(KEY, other)))
    assert cache.variants(other) == []


def test_the_least_recently_used_go_first_and_strangers_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 256 * 3500)
    keys = [f"ab{number:030x}" for number in range(4)]
    for key in keys[:3]:
        cache.add(key, None, bytes(1000))
    (folder / "ab" / "notes.txt").write_bytes(bytes(10_000))
    for age, path in enumerate(files(folder)):
        os.utime(path, (age, age))
    cache.variants(keys[0])
    cache.add(keys[3], None, bytes(1000))
    assert [bool(cache.variants(key)) for key in keys] == [True, False, True, True]
    assert (folder / "ab" / "notes.txt").exists()


def test_a_read_only_folder_is_still_read(folder):
    cache.add(KEY, 1, b"code")
    (folder / KEY[:2]).chmod(0o555)
    cache.add(KEY, 2, b"more")
    assert (1, b"code") in cache.variants(KEY)
    (folder / KEY[:2]).chmod(0o755)


def test_a_folder_that_cannot_exist_only_misses(folder):
    folder.write_text("a file")
    cache.add(KEY, 1, b"code")
    assert cache.variants(KEY) == [] and cache.usage().size == 0


def test_readers_never_see_half_a_write(folder):
    def use(number):
        cache.add(KEY, None, bytes([number]) * 100_000)
        found = cache.variants(KEY)
        # Windows may refuse to open a file that is being replaced, which counts as a miss.
        assert len(found) == 1 or (not found and os.name == "nt")
        assert all(code == code[:1] * 100_000 for _, code in found)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(use, range(100)))
    assert len(files(folder)) == 1
