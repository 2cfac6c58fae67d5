"""The actions of the mouse, on an element or at coordinates."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from playwright.async_api import ElementHandle, Frame, Mouse
from playwright.async_api import Error as PlaywrightError

from rollmill.core.errors import InvalidAction
from rollmill.environments.web import scripts
from rollmill.environments.web.elements import Element, Finder
from rollmill.environments.web.forms import Outcome
from rollmill.environments.web.playwright_errors import allowing_a_slow_page

Button = Literal["left", "right", "middle"]
Direction = Literal["down", "up", "left", "right"]

DRAG_STEPS = 10  # pages tell a drag from a click, and find what it passes over, by the moves between
MAX_DRAG_POINTS = 100
WHEEL_SCREENS = 0.5
WHEEL_CHECKS = 6
WHEEL_CHECK_INTERVAL_S = 0.05

_SIGNS: dict[Direction, tuple[int, int]] = {"down": (0, 1), "up": (0, -1), "left": (-1, 0), "right": (1, 0)}
_ROLES_WITHOUT_A_LABEL = ("button", "link")
_LABELLED_INPUT = """element => {
    const control = element.localName === 'label' ? element.control : element;
    return control?.localName === 'input' && ['checkbox', 'radio', 'file'].includes(control.type) ? control : null;
}"""
_IS_CHECKED = scripts.once_settled("control => control.isConnected && control.type !== 'file' ? control.checked : null")


@dataclass(frozen=True, slots=True)
class PointerActions:
    """Each public method raises InvalidAction or Playwright's error if it fails."""

    finder: Finder
    viewport: tuple[int, int]

    async def click(self, selector: str, button: Button, count: int) -> Outcome:
        element = await self.finder.one(selector)
        control = None
        if self.finder.role_of(selector) not in _ROLES_WITHOUT_A_LABEL:
            control = (await element.evaluate_handle(_LABELLED_INPUT)).as_element()
        if control is None:
            with allowing_a_slow_page():
                await element.click(button=button, click_count=count)
            return {"result": "clicked"}

        await _click_control(control, element, button, count)
        is_checked = None
        with contextlib.suppress(PlaywrightError):  # the click may have led to another page
            is_checked = await control.evaluate(_IS_CHECKED)
        return {"result": "clicked"} if is_checked is None else {"result": "clicked", "checked": is_checked}

    async def hover(self, selector: str) -> Outcome:
        element = await self.finder.one(selector)
        await element.hover()
        return {"result": "hovered"}

    async def scroll(self, direction: Direction, selector: str) -> Outcome:
        signs = list(_SIGNS[direction])
        main_frame = self.finder.session.page.main_frame
        frames: list[Frame] = []
        moved = None
        if not selector:
            frames = [main_frame, *await self.finder.shown_frames()]
        else:
            element = await self.finder.handle(selector)
            if inner := await element.content_frame():
                frames = [inner]
            else:
                moved = await element.evaluate(scripts.SCROLL_AROUND, signs)
        frame = main_frame
        for frame in frames:
            if moved := await frame.evaluate(scripts.SCROLL_PAGE, signs):
                break
        if not moved:
            why = "that pane cannot" if selector else "nothing on the screen can"
            return {"result": f"nothing moved, because {why} scroll further {direction}"}
        is_whole_page, position, end = moved
        what = "a pane"
        if is_whole_page:
            what = "the page" if frame is main_frame else "a frame"
        return {"result": "scrolled", "position": f"{what} is at {position} of {end} pixels"}

    async def click_at(self, x: float, y: float, button: Button, count: int) -> Outcome:
        await self._mouse_for((x, y)).click(x, y, button=button, click_count=count)
        return {"result": "clicked"}

    async def hover_at(self, x: float, y: float) -> Outcome:
        await self._mouse_for((x, y)).move(x, y)
        return {"result": "hovered"}

    async def drag(self, path: list[Sequence[float]]) -> Outcome:
        if len(path) > MAX_DRAG_POINTS or any(len(point) != 2 for point in path):
            raise InvalidAction(f"A drag has at most {MAX_DRAG_POINTS} points, each as [x, y]")
        mouse = self._mouse_for(*path)
        start, *others = path
        await mouse.move(*start)
        await mouse.down()
        try:
            for x, y in others:
                await mouse.move(x, y, steps=math.ceil(DRAG_STEPS / len(others)))
            await mouse.move(x, y)  # a drop target hears that it has been entered, and only then that it is under
        finally:
            await mouse.up()
        return {"result": "dragged the pointer"}

    async def scroll_at(self, x: float, y: float, direction: Direction) -> Outcome:
        mouse = self._mouse_for((x, y))
        frames = [self.finder.session.page.main_frame, *await self.finder.shown_frames()]
        await mouse.move(x, y)
        before = await _scroll_positions(frames)
        right, down = _SIGNS[direction]
        width, height = self.viewport
        await mouse.wheel(right * WHEEL_SCREENS * width, down * WHEEL_SCREENS * height)
        # The wheel returns before the page has moved, and it may move in several steps.
        latest = before
        for _ in range(WHEEL_CHECKS):
            await asyncio.sleep(WHEEL_CHECK_INTERVAL_S)
            positions = await _scroll_positions(frames)
            if before != positions == latest:
                break
            latest = positions
        return {"result": "turned the wheel, but nothing scrolled" if latest == before else "scrolled"}

    def _mouse_for(self, *points: Sequence[float]) -> Mouse:
        width, height = self.viewport
        for x, y in points:
            if not (0 <= x < width and 0 <= y < height):
                raise InvalidAction(f"({x:g}, {y:g}) is outside the screen, which is {width} by {height} pixels")
        return self.finder.session.page.mouse


async def _click_control(control: ElementHandle, named: Element, button: Button, count: int) -> None:
    """By its label, if that hides or covers it."""
    found = await control.evaluate_handle(scripts.LABEL_TO_CLICK)
    position = await found.evaluate("found => found?.position ?? null")
    label = (await found.evaluate_handle("found => found?.label")).as_element()
    with allowing_a_slow_page():
        await (label or named).click(button=button, click_count=count, position=position)


async def _scroll_positions(frames: list[Frame]) -> list[str]:
    return [await frame.evaluate(scripts.SCROLL_POSITIONS) for frame in frames]
