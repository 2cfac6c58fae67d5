"""Equations that end in 12, which `numeric` and `math` must judge alike."""

FALSE_EQUATIONS = [
    *("13 = 12", "x = 13 = 12", "13 = 12 = 12", "13 = 6 + 6 = 12", "6 + 7 = 12", r"(2 + 3) \times 4 = 12", "-12 = 12"),
    *(r"\frac{26}{2} = 12", r"13\text{ cm} = 12\text{ cm}", r"\$13 = \$12", "13 = 12 apples", "1,300 = 12"),
]
SOUND_EQUATIONS = [
    *("x = 5 + 7 = 12", "1 + 2 = 3 * 4 = 12", r"6 \div \frac{1}{2} = 12", "23/2 = 12", "14.5 - 2.5 = 12"),
    *(r"\sqrt{144} = 12", "2(6) = 12", r"0.12 = 12\%", "720 minutes = 12 hours", r"25 = 12 \pmod{13}"),
]
