"""A replica that plans ahead never waits for its next group."""

from itertools import islice
from queue import Empty, SimpleQueue

import pytest

from rowmill.backends.types.requests import RequestGroup
from rowmill.runner.execute.replica import prefetched


def test_the_engine_goes_on_while_an_answer_is_late_and_groups_keep_their_order():
    answers, groups = SimpleQueue(), [RequestGroup(number, [number]) for number in range(3)]
    incoming = prefetched(answers.get)
    assert [group.requests for group in islice(incoming, 5)] == [[]] * 5
    for answer in (*groups, None):
        answers.put(answer)
    assert [group for group in incoming if group.requests] == groups


def test_it_takes_only_one_group_more_than_the_engine_has():
    asked = SimpleQueue()
    incoming = prefetched(lambda: asked.put(1) or RequestGroup(0, [0]))
    next(group for group in incoming if group.requests)
    asked.get(), asked.get()
    with pytest.raises(Empty):
        asked.get(timeout=0.1)


def test_a_lost_connection_reaches_the_engines_thread():
    def pull():
        raise EOFError

    with pytest.raises(EOFError):
        list(prefetched(pull))
