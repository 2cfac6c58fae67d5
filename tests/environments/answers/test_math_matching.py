"""What `math` accepts, refuses and leaves ungraded. Each case is a reply and then the expected answer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.environments.answers.math_matching import MathMatcher
from rollmill.environments.answers.math_reading import given_formula
from support.equations import FALSE_EQUATIONS, SOUND_EQUATIONS

pytestmark = pytest.mark.usefixtures("bubblewrap")

EQUAL = {
    "working": [(equation, "12") for equation in SOUND_EQUATIONS if "hours" not in equation and "mod" not in equation],
    "variables": [("t(t+3)", "t^2+3t"), ("1+2m", "2m+1"), ("2 m", "2m"), ("m+m", "2 m"), ("ba", "ab"), ("cba", "abc")],
    "short words": [("ax - by", "-yb+xa"), (r"\frac12 at^2", "a t^2/2"), ("a-nm", "a - mn"), ("v - at", "v-ta")],
    "units": [
        *((unit, "5") for unit in (r"5\text{ cm}", "5 cm", "5cm", "5 m", "5 m/s", r"5\,\mathrm{cm}^2", "5 apples")),
        *((unit, "5") for unit in ("5 km/h", "5°C", r"\$5", r"5\ \mathrm{m\,s^{-1}}", r"\text{Area} = 5", "5 sec")),
        *(("5", unit) for unit in (r"5\text{ cm}", "5 m", r"5\mbox{ square inches}", r"5\%")),
        (r"12\text{ million}", "12000000"),
        (r"3+2\mathrm{i}", "2i+3"),
        (r"50\text{ percent}", "0.5"),
    ],
    "spaces": [
        *((r"1\,250", "1250"), ("10000", r"10\,000"), ("10 000", "10000"), ("2 1/2", "2.5"), ("2(3)", "6")),
        *((r"\log_2 8", "3"), (r"\log_2(8)", "3"), (r"\frac 1 2", "0.5"), (r"2\binom{4}{2}", "12"), ("(2)(3)", "6")),
    ],
    "precision": [
        *((r"16\times10^{-20}", r"1.6\times10^{-19}"), ("0.333333", r"\frac13"), ("4^{-30}", "2^{-60}")),
        *((r"6.02\times10^{23}", r"602\times10^{21}"), ("0.1x+0.2x", "0.3x"), (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2")),
    ],
    "unicode": [
        *(("90°", "90"), ("2√3", r"\sqrt{12}"), ("x²", "x^2"), ("½", "0.5"), ("(1,∞)", r"(1,\infty)")),
        *(("90", "90°"), (r"2\sqrt3", "2√3"), ("x^2", "x²"), ("x>1", "(1,∞)"), ("√(x+1)", r"\sqrt{1+x}")),
        ("2π", r"2\pi"),
    ],
    "sets": [
        *((r"x\geq 0", r"[0,\infty)"), ("x=3, y=4", "(3,4)"), (r"x=1 \text{ or } x=2", "2,1")),
        *((r"\{2,1\}", "1,2"), (r"\frac12 \text{ or } 0.5", "1/2"), ("6 : 8", "3:4")),
    ],
    "literals": [
        *(("East", r"\text{east}"), (r"\text{New York}", r"\text{New York}"), ("C", r"\text{(C)}"), ("ABC", "ABC")),
        ("4:30", r"4:30\text{ p.m.}"),
    ],
}
UNEQUAL = {
    "false equations": [(equation, "12") for equation in FALSE_EQUATIONS],
    "variables": [("3", "1+2m"), (r"\pi r^2", r"\pi r^2 h"), ("2s", "2t"), ("2", "2m"), ("12t", "12"), ("2 s", "2 h")],
    "short words": [("2st", "2"), (r"\pi rd", r"\pi"), ("2 at", "2"), (r"12\text{ apples in 3 boxes}", "3")],
    "hedges": [
        *((rf"12\text{{{words}}}", "12") for words in (" or 13 or 14", ", 13, 14", " or more", " million", " squared")),
        *((r"12\ \text{is wrong}", "12"), (r"0\text{ or more}", "0"), (r"\text{not } 12", "12")),
        *((r"12 \text{ (or 13)}", "12"), (r"12\text{ or thirteen}", "12"), (r"\text{at least } 12", "12")),
        *((r"11\text{ cm or } 12\text{ cm}", "12"), ("> 12", "12")),
    ],
    "spaces": [(r"1\,250", "251"), (r"1 \quad 2", "3"), ("2 3", "5"), ("2 3", "6"), ("2(3)", "5"), ("2{3}", "5")],
    "precision": [
        *((r"3.2\times10^{-19}", r"1.6\times10^{-19}"), ("2^{-70}", "2^{-60}"), ("0", "0.0000001")),
        *((r"\frac{1}{2^{98}}", r"\frac{1}{2^{99}}"), ("(2, 2^{-70})", "(2, 2^{-60})"), ("2^{-70}x", "2^{-60}x")),
        *(("x=2^{-70}", "x=2^{-60}"), ("0.0000004", "0.0000001"), ("1+2^{-200}", "1+2^{-300}")),
    ],
    "sets": [(r"\{1,2\}", "(1,2)"), ("(1,2)", r"\{1,2\}"), (r"\{2,1\}", "(2,1)"), ("x>0", r"[0,\infty)")],
    "literals": [("seat", "east"), ("CBA", "ABC"), ("2:15", "4:30"), ("4:30 am", "4:30 pm"), ("1:3:2", "1:2:3")],
}


def matches(reply, expected, is_cut=False):
    return MathMatcher().submit(reply, expected, is_cut=is_cut).result()


@pytest.mark.parametrize("kind", EQUAL)
def test_another_way_to_write_the_answer_is_accepted(kind):
    assert [case for case in EQUAL[kind] if not matches(rf"\boxed{{{case[0]}}}", case[1])] == []


@pytest.mark.parametrize("kind", UNEQUAL)
def test_a_different_answer_is_refused(kind):
    assert [case for case in UNEQUAL[kind] if matches(rf"\boxed{{{case[0]}}}", case[1])] == []


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        ("It is either 11 or 12.", "12", False),
        ("It is $11$ or $12$.", "12", False),
        ("It is 11 apples or 12 apples.", "12", False),
        ("The answer is not 12.", "12", False),
        (r"The answer is not $2\sqrt3$.", r"2\sqrt3", False),
        ("Answer: 12 (or maybe 13)", "12", False),
        ("Answer: 12\n13\n14", "12", False),
        ("The answer is 12\n13", "12", False),
        ("Answer: 12\nor 13", "12", False),
        ("The answer is 13 = 12.", "12", False),
        ("The answer is 2√3", "2", False),
        ("Thus it is x^2", "2", False),
        ("The answer is 2√3", r"2\sqrt3", True),
        ("The answer is 12, a number with 6 divisors.", "12", True),
        ("It takes 120 minutes, or 2 hours.", "2", True),
        ("She pays $5 each, so **$20** in all!", "20", True),
        ("The roots are $1$ and $2$.", "1,2", True),
        ("So we get\n\\[\nx^2\n+ 1\n\\]\nas required.", "1+x^2", True),
        ("Answer: 5 (2 red and 3 blue)", "5", True),
        ("The total:\n- 6", "6", True),
        ("He sells 3,000 + 4 = 3,004 DVDs.", "3004", True),
        ("So he saves 60-26=$34 a month", "34", True),
        ("So $360 + 2x = 600$, or $x = 120.$", "120", True),
        ("So x = 1 or x = 2.", "2", False),
        ("So 1 + 1 = 3 or 1 + 1 = 2.", "3", False),
        ("We get h = 8,000", "8000", True),
        ("There are 12!", "12", True),
        ("The answer is east.", "east", True),
        ("答案是12。", "12", True),
    ],
)
def test_a_formula_is_read_whole_from_its_sentence(reply, expected, is_right):
    assert matches(reply, expected) is is_right


@pytest.mark.parametrize(
    "expected", [r"\frac{1}{", "2 3", "1 +", r"12\text{ or more}", r"2\text{ hours }30\text{ minutes}", r"\nope{2}+"]
)
def test_an_expected_answer_that_cannot_be_read_is_not_graded(expected):
    for reply in (None, "1", expected):
        with pytest.raises(ValueError, match="cannot read the expected answer"):
            matches(reply, expected)


def test_a_reply_that_was_cut_in_its_answer_scores_0():
    assert not matches(r"First \boxed{12}. No, that is wrong. It is \boxed{1", "12", is_cut=True)
    assert not matches("Answer: 1", "1", is_cut=True)


PIECES = [*"012.,/-=a{}()^$* \n√½²\\", r"\frac", r"\text{", " or ", "not ", " million", "answer is ", "sqrt", "ς"]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.booleans())
def test_reading_a_reply_never_raises(reply, is_marked):
    given_formula(reply, is_marked=is_marked)
