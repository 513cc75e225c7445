from seqshard.errors import one_line, shortened


def test_a_long_text_keeps_both_ends():
    assert shortened("abcdefgh", 8) == "abcdefgh"
    assert shortened("abcdefgh", 5) == "abc[...]gh"
    assert shortened("abcdefgh", 1, "[{} more]") == "a[7 more]"


def test_a_message_that_is_passed_on_is_not_shortened_again():
    once = one_line("a.csv, line 2: " + "\x1b" * 5000 + " Fix it.")
    assert once.startswith("a.csv, line 2: \\x1b") and once.endswith(" Fix it.") and len(once) < 1000
    assert one_line(once) == once
