"""The quick digest of a prompt against the plain one, on which stored keys depend."""

from hypothesis import given
from hypothesis import strategies as st

from rowmill.backends.types.requests import packed_ids
from rowmill.runner.tasks.generate import tokens_digest
from rowmill.schemas.digests import digest

_ids = st.sampled_from([1, 999, 2**17, 2**20 - 1, 2**20, 2**63 - 1]).flatmap(
    lambda most: st.lists(st.integers(0, most), max_size=9).map(lambda ids: [*ids, most])
)


@given(_ids, st.sampled_from([{}, {"stop": ["é\0"], "max_new_tokens": 3}]))
def test_a_prompt_has_the_key_of_its_json(tokens, settings):
    assert tokens_digest("0f", packed_ids(tokens), settings) == digest("0f", tokens, settings)
