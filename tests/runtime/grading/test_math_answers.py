"""Math and question answering, from a model's reply to the row."""

import pytest

import rollmill
from rollmill._api.replay import replay
from rollmill.environments.answers.math_matching import MathMatcher
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.driver.progress import ProgressListener
from support.mock_model import completion
from support.tools import write_tasks

TOO_SLOW = r"\boxed{9^{9^{9^{9^9}}} - 9^{9^{9^9}}}"


@pytest.mark.parametrize(
    ("reply", "expected", "is_right"),
    [
        (r"So it is $\boxed{\frac{1}{\sqrt2}}$, in 3 steps.", r"\frac{\sqrt{2}}{2}", True),
        (r"\boxed{(9, 4)}", "(1, 4)", False),
        ("Answer: (x+1)^2", "x^2 + 2x + 1", True),
        ("x + 2", "2", False),
        ("2*pi", r"2\pi", True),
        ("sqrt(12)", r"2\sqrt3", True),
        ("3e5", 300000, True),
        ("She is left with 18 dollars.", "9 * 2 = 18\n#### 18", True),
        (r"\boxed{\text{east}}", r"\text{east}", True),
        (r"\boxed{\text{west}}", r"\text{east}", False),
        (r"\boxed{2}", ["1", "2"], True),
        ("", "2", False),
        ("__import__('os')._exit(0)", "2", False),
    ],
)
def test_math_compares_by_meaning(bubblewrap, reply, expected, is_right):
    assert MathMatcher().submit(reply, expected).result() is is_right


@pytest.mark.parametrize(
    ("problem", "reply", "expected", "is_right"),
    [
        (r"Simplify $\sqrt{12}$.", r"I cannot simplify $\sqrt{12}$.", r"2\sqrt3", False),
        (r"Simplify $\sqrt{12}$.", r"\boxed{sqrt(12)}", r"2\sqrt3", False),
        (r"Simplify $\sqrt{12}$.", r"\boxed{\sqrt{12} = 2\sqrt{3}}", r"2\sqrt3", True),
        (r"Simplify $\sqrt{12}$.", r"\boxed{\sqrt{12}}", [r"2\sqrt3", r"\sqrt{12}"], True),
        (r"What is \[\dfrac14 + \dfrac{1}{4}?\]", r"\boxed{1/4+1/4}", r"\frac12", False),
        (r"What is $\left(2\cdot 3\right)^2$?", r"\boxed{(2 \times 3)^{2}}", "36", False),
        (r"Reduce $\frac{6}{8}$.", r"\boxed{\frac68}", r"\frac34", False),
        ("Factor $x^2-1$.", r"\boxed{x^2 - 1}", "(x-1)(x+1)", False),
        ("Solve $x^2 < 4$.", r"\boxed{x^2 < 4}", "(-2, 2)", False),
        ("Solve $x^2 < 4$.", r"\boxed{-2 < x < 2}", "(-2, 2)", True),
        (r"Which is greater, $1+\sqrt2$ or $2$?", r"\boxed{1+\sqrt2}", r"\sqrt{2}+1", True),
        ("Reflect $y = x^2 + 1$ in the y-axis.", r"\boxed{y = x^2+1}", "x^2+1", True),
        (r"A coin shows heads with chance $\frac12$. And tails?", r"\boxed{\frac12}", "0.5", True),
        ("It costs $12.00, and 20% is tax. What do I pay?", r"\boxed{12.00}", "12", True),
        ("If $x = 3.0$, what is $|x|$?", r"\boxed{x = 3.0}", "3", True),
    ],
)
def test_a_copy_of_the_problem_is_no_answer(bubblewrap, problem, reply, expected, is_right):
    assert MathMatcher().submit(reply, expected, problem=problem).result() is is_right


@pytest.mark.parametrize("keys", [{"graders": ["math"]}, {"environment": {"type": "question", "match": "math"}}])
def test_a_policy_that_repeats_its_prompt_earns_nothing(collect, bubblewrap, tmp_path, keys):
    prompts = ["Compute $3^2$.", [{"role": "user", "content": "Compute $3^2$."}], "Repeat $9$."]
    tasks = write_tasks(tmp_path, [{"prompt": prompt, "answer": "9"} for prompt in prompts])
    _, episodes = collect(**{"environment": "question"} | keys, policy=lambda prompt: prompt, tasks=tasks)
    assert [episode.total_reward for episode in episodes] == [0, 0, 1]


def test_an_expected_answer_with_no_math_is_not_graded(bubblewrap):
    with pytest.raises(ValueError, match="cannot read the expected answer"):
        MathMatcher().submit(None, "see the figure above").result()


@pytest.mark.slow
@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"])
def test_an_answer_that_takes_too_long_scores_0(bubblewrap, sandbox):
    matcher = MathMatcher(timeout=0.5, sandbox=sandbox)
    assert matcher.submit(TOO_SLOW, "2").result() is False
    assert matcher.submit("2", "2").result() is True


@pytest.mark.slow
def test_a_slow_answer_holds_up_no_neighbour(bubblewrap):
    slow = MathMatcher(timeout=600).submit(TOO_SLOW, "2")
    try:
        assert MathMatcher().submit("2", "2").result() is True
        assert not slow.done()
    finally:
        slow.cancel()


@pytest.fixture
def ask(collect, mock_models, tmp_path):
    """Runs a task for each reply, whose answer is 12."""

    def ask(replies, environment="question", **keys):
        def respond(request):
            prompt = request["messages"][-1]["content"]
            return replies[int(prompt)] if prompt.isdecimal() else completion()

        tasks = write_tasks(tmp_path, [{"prompt": str(at), "answer": "12"} for at in range(len(replies))])
        return collect(environment, mock_models(default=respond).policy(), tasks=tasks, **keys)

    return ask


def test_correctness_format_and_length_add_up(ask, bubblewrap):
    replies = [
        completion(r"<think>7?</think>\boxed{\frac{24}{2}}", usage=(1, 50)),
        completion(r"\boxed{13}", usage=(1, 500), reasoning_content="12?"),
        completion("Answer: 12", usage=(1, 25)),
        completion("let me try 12", "length", usage=(1, 100)),
    ]
    graders = [
        "math",
        {"type": "format", "pattern": "(?s)^<think>.*</think>", "weight": 0.25},
        {"type": "length", "max_tokens": 100, "weight": -0.5},
    ]
    _, episodes = ask(replies, graders=graders)
    assert [episode.answer for episode in episodes] == [r"\frac{24}{2}", "13", "12", None]
    assert [episode.total_reward for episode in episodes] == [1, -0.25, 0.875, -0.5]
    assert episodes[1].raw_reply == r"<think>12?</think>\boxed{13}"


@pytest.mark.parametrize("match", ["numeric", "math"])
async def test_question_scores_a_cut_reply_0_and_replays_the_same(ask, bubblewrap, match):
    replies = [completion("let me try 12", "length"), completion("It is 12"), completion(r"\boxed{12} and", "length")]
    summary, episodes = ask(replies, {"type": "question", "match": match})
    assert [(episode.total_reward, episode.answer) for episode in episodes] == [(0, None), (1, "It is 12"), (1, "12")]
    comparison = await replay(StoredRun(summary.output), None, [], ProgressListener())
    assert (comparison.episodes, comparison.different) == (3, 0)


def test_a_format_grader_does_not_turn_correctness_off_in_silence(tmp_path):
    def notes(environment, *graders):
        tasks = write_tasks(tmp_path, [{"prompt": "6 + 6?", "answer": "12"}])
        config = {"environment": environment, "policy": lambda _: "12", "tasks": tasks, "graders": list(graders)}
        return " ".join(rollmill.check(config).notes)

    tidy = {"type": "format", "pattern": r"^\d+$"}
    assert "a grader turns its matching off; set environment.match" in notes("question", tidy)
    assert "environment.match" not in notes("question", tidy, "numeric")
    assert "environment.match" not in notes({"type": "question", "match": "exact"}, tidy)
