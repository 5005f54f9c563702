from rowmill.runner.inputs.identity import upstream_error


def test_the_first_cause_outlasts_many_steps_and_is_no_part_of_the_key():
    text = "bad_row: in a.pdf, page 2 has no text."
    for hops in range(4):
        text = str(error := upstream_error({"a_error": text}, ["a_error"]))
        assert text.count("bad_row") == 1
        code = "upstream" if hops else "bad_row"
        assert error.keyed_text == f"upstream: it failed earlier with {code}, as a_error says."
