import random

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer

from rowmill.runner.search import shingles, text_repeats, threads
from rowmill.runner.search.text_repeats import repeated_texts


@pytest.fixture
def repeats(tmp_path):
    def find(texts, threshold=0.8, ngram=3):
        with threads.parallel_map() as mapped:
            return repeated_texts(enumerate(texts), threshold, ngram, tmp_path, mapped)

    return find


def words(generator, count):
    return [f"w{generator.randrange(5000)}" for _ in range(count)]


def edited(generator, text, edits):
    text = text.split()
    for word in words(generator, edits):
        text[generator.randrange(len(text))] = word
    return " ".join(text)


def families(count):
    """Texts of which two thirds are edits of an earlier one, and so form chains."""
    generator, texts = random.Random(0), []
    for row in range(count):
        is_new = row % 3 == 0
        text = " ".join(words(generator, generator.randint(20, 90))) if is_new else generator.choice(texts)
        texts.append(text if is_new else edited(generator, text, generator.randrange(6)))
    return texts


@pytest.mark.parametrize(
    ("threshold", "ngram"),
    [(0.8, 3), (1, 3), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in [(0.5, 5), (0.95, 1), (0.05, 2)])],
)
def test_each_dropped_text_is_similar_to_a_kept_one_and_few_are_missed(repeats, threshold, ngram):
    texts = families(600)
    grams = CountVectorizer(ngram_range=(ngram, ngram), binary=True).fit_transform(texts)
    shared = (grams @ grams.T).toarray()
    jaccard = shared / (shared.diagonal() + shared.diagonal()[:, None] - shared)
    found = repeats(texts, threshold, ngram)
    assert found.similarities.tolist() == jaccard[found.rows, found.others].tolist()
    assert len(found.rows) > 50 and (found.similarities >= threshold).all() and (found.others < found.rows).all()
    kept = np.setdiff1d(np.arange(len(texts)), found.rows)
    assert np.isin(found.others, kept).all()
    assert np.tril(jaccard[np.ix_(kept, kept)] >= threshold, -1).sum() <= 0.01 * len(found.rows)


def test_a_full_batch_of_short_texts(repeats):
    count = shingles.MAX_TEXTS
    assert repeats([f"w{at % (count - 1)}" for at in range(count + 2)]).others.tolist() == [0, 1, 2]


def test_nothing_follows_the_batches_or_the_threads(repeats, monkeypatch):
    texts = [*families(150), "", "a", "a b", "?", "", "a"]
    monkeypatch.setattr(text_repeats, "_BUCKET_TEXTS", 2)
    whole = repeats(texts)
    monkeypatch.setattr(threads, "thread_count", lambda: 5)
    monkeypatch.setattr(shingles, "_WORDS_AT_ONCE", 50)
    monkeypatch.setattr(text_repeats, "_SHINGLES_AT_ONCE", 200)
    for size in (1, 7):
        monkeypatch.setattr(text_repeats, "MAX_TEXTS", size)
        assert [column.tolist() for column in repeats(texts)] == [column.tolist() for column in whole]
    monkeypatch.setattr(text_repeats, "_BLOCK_TEXTS", 1)
    assert repeats(texts).rows.tolist() == whole.rows.tolist()


CHINESE = "水磨坊借用河流的一点落差把它变成动力上游的堰抬高水位引水渠把一部分水流引向水轮流过水轮之后尾水渠把水送回河里"
THAI = "โรงสีพลังน้ำยืมแรงตกของแม่น้ำมาเปลี่ยนเป็นงานฝายต้นน้ำยกระดับน้ำและรางน้ำพาน้ำส่วนหนึ่งไปยังกังหัน"


@pytest.mark.parametrize(
    ("first", "second", "is_copy"),
    [
        ("", "", True), ("", " ", False), ("?", "!", False), ("...", "...", True), ("", "a", False),
        ("yes", "Yes.", True), ("yes", "no", False), ("a b", "b a", False), ("a b", "ab", False),
        ("a b", "a b c", False), ("Hello,  world!", "hello\nworld", True), ("caf\u00e9", "cafe\u0301", True),
        ("5 - 3", "5 / 3", False), ("1.5", "15", False), ("-5", "5", False), ("\U0001f600", "\U0001f622", False),
        ("STRASSE", "stra\u00dfe", True), ("a\0b", "a\0c", False), ("कि", "का", False),
        (CHINESE, CHINESE.replace("堰", "坝"), True), (CHINESE, CHINESE[::-1], False), ("你好", "再见", False),
        (THAI, THAI.replace("ฝาย", "ฝา"), True),
    ],
)  # fmt: skip
def test_short_texts_signs_and_scripts_without_spaces(repeats, first, second, is_copy):
    assert repeats([first, second]).rows.tolist() == [1] * is_copy


@pytest.mark.parametrize("kind", ["equal", "nearly equal", pytest.param("one template", marks=pytest.mark.slow)])
def test_the_work_for_a_text_is_bounded_in_a_large_group(repeats, kind, monkeypatch):
    generator, compared = random.Random(1), []
    jaccard = text_repeats._StoredShingles._jaccard
    monkeypatch.setattr(
        text_repeats._StoredShingles, "_jaccard", lambda *call: compared.extend(call[1]) or jaccard(*call)
    )
    template, own = words(generator, 80), {"equal": 0, "nearly equal": 1, "one template": 18}[kind]
    texts = [" ".join(template + words(generator, own)) for _ in range(1500)]
    found = repeats([*texts, *(f"{text} more" for text in texts[-100:])])
    assert found.others.tolist() == (list(range(1400, 1500)) if kind == "one template" else [0] * 1599)
    assert np.bincount(compared).max() <= (300 if kind == "one template" else 1)
    assert len(compared) == 1 or kind != "equal"
