import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill import ConfigError
from rollmill.environments.answers.extraction import marked_answer
from rollmill.environments.answers.matching import KINDS, Matcher
from rollmill.environments.answers.numbers import last_number
from support.equations import FALSE_EQUATIONS, SOUND_EQUATIONS
from support.tools import ROOT


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"So \boxed{\frac{1}{2}}, as \text{said}.", r"\frac{1}{2}"),
        (r"\boxed{1} or rather \boxed{\{2, 3\}}", r"\{2, 3\}"),
        (r"\boxed{4}. I was told to use \boxed{}.", "4"),
        (r"\boxed{4}, or maybe \boxed{5", "4"),
        (r"$\boxed 7$", "7"),
        (r"\boxed{\text{Lyon}}", "Lyon"),
        ("<answer> no <answer>Lyon</answer>", "Lyon"),
        (r"<answer>It is \boxed{8}.</answer>", "8"),
        ("Working.\n**Answer:** Lyon\nHope that helps.", "Lyon"),
        ("**Final Answer: Lyon**", "Lyon"),
        ("### Answer:\n\n$x + 1$.", "x + 1"),
        ("It follows. The answer is: **C**", "C"),
        ("3 + 4 = 7\n#### 7", "7"),
        ("#### 2 Results\nNone.", None),
        ("To check my answer: 3 + 4 is 7", None),
    ],
)
def test_the_last_mark_is_the_answer(reply, answer):
    assert marked_answer(reply) == answer


@given(
    st.text(), st.recursive(st.text("ab1+", min_size=1), lambda inner: st.builds(r"\f{{{}}}{}".format, inner, inner))
)
def test_a_closing_box_wins_over_any_text_before_it(before, answer):
    assert marked_answer(f"{before} \\boxed{{{answer}}}") == answer


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (r"2\frac{3}{4}", 2.75),
        ("-2 3/4 cups", -2.75),
        ("2¾", 2.75),
        (r"-\dfrac3{8}", -0.375),
        (r"12\,500", 12500),
        ("12\N{NARROW NO-BREAK SPACE}500 km", 12500),
        (r"a loss: -\$40", -40),
        ("it is \N{EN DASH}4 now", -4),
        (r"6 \cdot 10^{-2}", 0.06),
        ("6 × 10³", 6000),
        (r"45^\circ", 45),
        ("9 m^2", 9),
        ("10 - 4 = 6", 6),
        ("The total:\n- 6", 6),
        ("$6/hour", 6),
        ("\N{FULLWIDTH DIGIT FOUR}\N{FULLWIDTH DIGIT TWO}", 42),
    ],
)
def test_numbers_are_read_as_they_are_written(text, number):
    assert float(last_number(text)) == number


@pytest.mark.parametrize(
    "formula",
    [
        *("(2, 5)", r"(-\infty, 5]", "1+5i", r"5\sqrt3", r"5\pi", "x - 5", "5 + x", "5x", "5R^2", "2^5", "21_5"),
        *(r"\frac{5}{e}", r"\sin 5", "1:05", "3,5", "1 500", "2\N{EN DASH}5", "1/2/2005", "3 7/2", "5/0", r"1 \pm 5"),
    ],
)
def test_a_number_in_a_formula_is_no_answer_and_no_key(formula):
    assert last_number(formula) is None
    with pytest.raises(ValueError, match="use the math grader"):
        Matcher("numeric").matches("5", formula)


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        (r"\boxed{5}, found in 2 steps", True),
        (r"\boxed{6}, and not 5", False),
        (r"\boxed{x = 2 + 3 = 5}", True),
        (r"\boxed{4, 5}", False),
        (r"\boxed{- 5}", False),
        ("Answer: 5 (2 red and 3 blue)", True),
        ("Answer: after 2 days she has 5", True),
        ("She has **5 pens** after 2 days.", True),
        ("**Step 2:** she has 5", True),
        ("With **2** more, 3 + 2 = 5", True),
    ],
)
def test_the_marked_number_wins(reply, is_right):
    assert Matcher("numeric").matches(reply, "2 + 3 = 5 pens.\n#### 5") is is_right


@pytest.mark.parametrize(
    ("kind", "reply", "is_right"),
    [
        ("numeric", "maybe 4, or 5", False),
        ("numeric", "perhaps 5", False),
        ("numeric", "5", True),
        ("numeric", r"\boxed{5}. To check, 1", True),
        ("choice", "maybe the answer is B", False),
        ("choice", "B", True),
    ],
)
def test_a_cut_reply_answers_only_by_a_mark_or_as_a_whole(kind, reply, is_right):
    assert Matcher(kind).matches(reply, "B" if kind == "choice" else 5, is_cut=True) is is_right


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        *((reply, "B") for reply in ("B", "(b)", "**B.**", r"\boxed{\text{(B)}}", "B) a seal", "Option B")),
        *((reply, "B") for reply in ("A is wrong. The answer is (B).", "Answer: B because it swims")),
        ("The answer is A because it swims", "A"),
        ("Answer: A. A seal", "A"),
        *((reply, "B") for reply in ("B\n\nExplanation: A is a cat, and C is a dog.", "Option B is correct.")),
        *((reply, "B") for reply in ("I pick B.", '{"answer": "B"}', "Answer: B, not A or C", "Answer: B. A or C")),
        *((reply, None) for reply in ("Answer: B (or C)", "Answer: B. Or maybe C.", "A\nB\nC", "B\nOr C")),
        *((reply, None) for reply in ("A is correct. B is correct.", "A or B is correct.", "I pick B or C")),
        *((reply, None) for reply in ("Option B is not correct.", "If B is correct, why?", "I would not pick B")),
        *((reply, None) for reply in ("A seal swims.", "Answer: A seal", "The answer is A or B", "Answer: A, B")),
        *((reply, None) for reply in ("A) a crow B) a seal", "(A) or (B)", "The answer is a seal", "I do not know")),
    ],
)
def test_a_reply_picks_at_most_one_option(reply, letter):
    picked = [option for option in "ABCI" if Matcher("choice").matches(reply, f"({option})")]
    assert picked == ([letter] if letter else [])


@pytest.mark.parametrize(
    "reply",
    [
        *("Answer: A\nB\nC", "Answer:\nA\nB", "**Answer: A**\n\n**B**", "Answer: A.\r\n(B)\r\n", "Answer: A\nor B"),
        *("The answer is A\nB\nC", "I pick A.\nOr maybe B.", "A) a crow\nB\nC", "Answer: A\nA\nB"),
    ],
)
def test_letters_on_the_lines_below_are_other_guesses(reply):
    assert not any(Matcher("choice").matches(reply, option) for option in "ABC")


@pytest.mark.parametrize("reply", ["Answer: A\nA", "Answer: A\nB is a cat.", "Answer: A\nI hope that helps."])
def test_other_lines_below_leave_the_pick_alone(reply):
    assert Matcher("choice").matches(reply, "A")


def test_a_position_is_not_taken_for_a_letter():
    with pytest.raises(ValueError, match="from 0 or from 1"):
        Matcher("choice").matches("B", 1)


def test_a_small_float_is_expected_without_an_exponent_too():
    assert Matcher("exact").matches("0.00001", 0.00001)
    assert Matcher("exact").matches("1e-05", 0.00001)


def test_extract_is_off_for_exact_unless_it_is_set():
    assert not Matcher("exact").matches("Answer: Lyon.", "Lyon")
    assert Matcher("exact", extract="auto").matches("Answer: Lyon.", "Lyon")
    by_pattern = Matcher("exact", extract=r"City=(\w+)")
    assert by_pattern.matches("City=Nice, no, City=Lyon", "Lyon")
    assert not by_pattern.matches("Lyon", "Lyon")


@pytest.mark.parametrize("setting", ["boxed", "(", ""])
def test_a_mistyped_extract_is_refused(setting):
    with pytest.raises(ConfigError, match="extract"):
        Matcher("exact", extract=setting)


PIECES = [*"0179.,/-=e{}()^$* \n\0", r"\frac", r"\boxed{", "Answer:", "<answer>", r"\times 10^", "½", "A"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.sampled_from(KINDS), st.booleans())
def test_no_reply_leaves_a_sound_task_ungraded(reply, kind, is_cut):
    expected = "A" if kind == "choice" else "1"
    assert Matcher(kind, extract="auto").matches(reply, expected, is_cut=is_cut) in (True, False)


@pytest.mark.parametrize("reply", ["9" * 1900 + "e999", r"1 \times 10^{99999999}", "1e999/0." + "0" * 900 + "1"])
def test_a_huge_number_is_just_wrong(reply):
    assert not Matcher("numeric").matches(reply, 0.5)


@pytest.mark.parametrize(
    "reply",
    [
        *(r"\boxed{11 \text{ or } 12}", "Answer: 11 or 12", r"\boxed{\text{not } 12}", "Answer: 12 (or maybe 13)"),
        *("It is either 11 or **12**.", "The answer isn't 12.", "Answer: 12 or more", "Answer: x = 11 or x = 12"),
        *("11 cats or 12 cats", "Between 11 and 12", r"\boxed{11 \text{ and } 12}", "12 is wrong"),
        *("Answer: 12\n13\n14", "Answer: 12\nor 13", "Answer: 11\n12", r"\boxed{x = 11, x = 12}"),
        *(
            r"\boxed{x >= 12}",
            "Answer: length <= 12",
            "It is > 12",
            r"\boxed{x=11 \text{ and } x=12}",
            r"So $x \geq 12$.",
        ),
    ],
)
def test_a_hedged_number_is_no_answer(reply):
    assert not Matcher("numeric").matches(reply, 12)


@pytest.mark.parametrize(
    "reply",
    [
        *("720 minutes, or 12 hours", "1200 cents, or $12", "24/2 or 12", "0.12, or 12%", "Answer: 12 (not 13)"),
        *("It is not 11 but 12.", "11 or 12? It is 12.", "She needs at least 12.", "No more than 12 fit."),
        *("Answer: 12\n12", "Answer: 12\n\n1. Add them.", "Answer: x = 3, so y = 12"),
    ],
)
def test_a_restated_number_is_no_hedge(reply):
    assert Matcher("numeric").matches(reply, 12)


@pytest.mark.parametrize("equation", FALSE_EQUATIONS)
def test_a_false_equation_is_no_answer(equation):
    for reply in (rf"\boxed{{{equation}}}", f"Answer: {equation}", f"The answer is {equation}."):
        assert not Matcher("numeric").matches(reply, 12)


@pytest.mark.parametrize("equation", SOUND_EQUATIONS)
def test_working_may_round_convert_and_run_on(equation):
    assert Matcher("numeric").matches(rf"\boxed{{{equation}}}", 12)


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        *((reply, False) for reply in ("Answer: 1", "Answer: 1.", "#### 1", r"\boxed 1", r"\boxed{1}, no: \boxed{2")),
        *((reply, False) for reply in (r"\boxed{1}. Final answer:", "<answer>1</answer> no <answer>2")),
        *((reply, True) for reply in ("Answer: 1\nTo check, 2", "Answer: 1. To check, 2", "Answer: **1**")),
        (r"Answer: \boxed{1}", True),
    ],
)
def test_a_mark_that_was_cut_is_no_answer(reply, is_right):
    assert Matcher("numeric").matches(reply, 1, is_cut=True) is is_right


def test_a_patterns_match_that_was_cut_is_no_answer():
    matcher = Matcher("numeric", extract=r"Result=(\d+)")
    assert not matcher.matches("Result=1", 1, is_cut=True)
    assert matcher.matches("Result=1, since", 1, is_cut=True)


def test_the_documented_pattern_reads_big_bench_hard_replies():
    pattern = re.search(r"ignore_case: true\n +extract: '(.*)'", (ROOT / "docs/tasks.md").read_text())[1]
    matcher = Matcher("exact", ignore_case=True, extract=pattern)
    for reply in ("So the answer is True.", "**True**", "true", "It holds.\n\n**Answer:** True\n"):
        assert matcher.matches(reply, "True")
    assert matcher.matches("So the answer is ] ) }.", "] ) }")
    assert not matcher.matches("So the answer is not True.", "True")


def test_the_documented_format_pattern_needs_no_opening_tag():
    pattern = re.search(r"type: format, pattern: '(.*)'", (ROOT / "docs/math.md").read_text())[1]
    replies = ("<think>a</think>1", "a</think>1", "1<think>a</think>", "<think>a", "1")
    assert [bool(re.search(pattern, reply)) for reply in replies] == [True, True, False, False, False]
