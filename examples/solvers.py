"""Scripted policies that solve the example tasks from their observations alone."""

import random
import re
from collections.abc import Generator
from typing import Any

from rollmill import Action, Observation

Script = Generator[Action, dict[str, Any], None]


def do(name: str, **parameters: Any) -> Action:
    return Action(name, parameters)


def refs(page: dict[str, Any], role: str, name: str | None = None) -> list[str]:
    """The references of the snapshot's elements with this role, and this name if one is given."""
    label = "" if name is None else f' "{re.escape(name)}"'
    return re.findall(rf"- '?{role}{label}[^\n]*?\[ref=(\w+)\]", page["snapshot"])


class Scripted:
    """A policy written as a generator, which yields an action and is sent the next observation's data."""

    inline = True
    _script: Script | None = None

    def act(self, observation: Observation) -> Action:
        try:
            if self._script is None:
                self._script = self.play(observation.data)
                return next(self._script)
            return self._script.send(observation.data)
        except StopIteration:
            return do("finish")

    def play(self, first: dict[str, Any]) -> Script:
        raise NotImplementedError


class Shopper(Scripted):
    def play(self, page: dict[str, Any]) -> Script:
        quantity, item = re.findall(r"Order (\d+) of the (\w+)", page["goal"])[0]
        page = yield do("select", selector=refs(page, "combobox")[0], option=item)
        page = yield do("type", selector=refs(page, "textbox")[0], text=quantity)
        page = yield do("click", selector=refs(page, "button", "Order")[0])
        page = yield do("click", selector=refs(page, "link", "Prices")[0])
        price = float(re.findall(rf"{item}: ([\d.]+)", page["content"])[0])
        yield do("finish", answer=f"{price * int(quantity):.2f}")


class Mender(Scripted):
    def play(self, first: dict[str, Any]) -> Script:
        sign = {"sum": "+", "product": "*", "remainder": "%"}[re.findall(r"print the (\w+)", first["goal"])[0]]
        yield do("execute", command=f"sed -i 's/ - / {sign} /' tool.sh")


class Clerk(Scripted):
    def play(self, first: dict[str, Any]) -> Script:
        field, subject = re.findall(r"Find the (\w+) in the note about the (\w+)", first["goal"])[0]
        found = yield do("search", pattern=f"{subject}.*")
        note = yield do("read", filepath=found["matches"][0])
        yield do("write", filepath="result.txt", content=re.findall(rf"{field}: (.*)", note["content"])[0])


class MiniWoB(Scripted):
    """For click-button, click-link, enter-text, login-user and choose-list."""

    def play(self, page: dict[str, Any]) -> Script:
        goal = page["goal"]
        quoted = re.findall(r'"([^"]*)"', goal)
        if goal.startswith("Click on the"):
            yield do("click", selector=refs(page, "button", quoted[0])[0])
            return
        if goal.startswith("Select"):
            option = re.findall(r"Select (.*) from the list", goal)[0]
            page = yield do("select", selector=refs(page, "combobox")[0], option=option)
        for index, text in enumerate(quoted):
            page = yield do("type", selector=refs(page, "textbox")[index], text=text)
        yield do("click", selector=refs(page, "button")[0])


class Reckoner(Scripted):
    def play(self, question: str) -> Script:
        a, b = re.findall(r"\d+", question.replace(",", ""))
        result = yield do("multiply" if "times" in question else "divide", a=int(a), b=int(b))
        yield do("finish", answer=str(result))


def add_up(question: str) -> str:
    """For reasoning-gym's chain_sum."""
    terms = re.findall(r"[-+]?\d+", question.rpartition(":")[2].replace(" ", ""))
    return f"<answer>{sum(map(int, terms))}</answer>"


def any_free_cell(message: str) -> str:
    """For TextArena's TicTacToe."""
    return random.choice(re.findall(r"\[\d\]", message.rpartition("Available Moves")[2]))
