"""How a selector finds its element."""

import asyncio
import contextlib
import re
from dataclasses import dataclass

from playwright.async_api import ElementHandle, Frame, Locator
from playwright.async_api import Error as PlaywrightError

from rollmill.core.errors import InvalidAction
from rollmill.core.execution import running_time
from rollmill.environments.web import scripts
from rollmill.environments.web.page_text import FRAME_TIMEOUT_S
from rollmill.environments.web.session import Session

MAX_ELEMENT_WAIT_S = 2.0  # for an element that is not there yet; most often it never will be
POLL_INTERVAL_S = 0.1

Element = Locator | ElementHandle

_REFERENCE = re.compile(r"\[?(?:aria-ref=|ref=|@)?((?:f\d+)?e\d+|c\d+)\]?")


@dataclass(frozen=True, slots=True)
class Finder:
    """Looks in the current tab, and then in its frames. Its methods raise InvalidAction if nothing matches."""

    session: Session
    timeout: float

    async def one(self, selector: str) -> Element:
        """The first match that is visible, or else the first match."""
        if reference := reference_in(selector):
            return await self._referred_to(reference, selector)
        matches = await self.in_each_frame(selector)
        for _, found in matches:
            visible = found.filter(visible=True)
            if await visible.count():
                return visible.first
        _, found = matches[0]
        return found.first

    async def handle(self, selector: str) -> ElementHandle:
        """As `one`, but it stays the same element even if that no longer matches."""
        element = await self.one(selector)
        return await element.element_handle() if isinstance(element, Locator) else element

    async def in_each_frame(self, selector: str) -> list[tuple[Frame, Locator]]:
        """For a selector that is no ref: each frame that has matches, with them."""
        return await self._wait_for(selector, min(MAX_ELEMENT_WAIT_S, self.timeout), only_visible=False)

    async def wait_until_visible(self, selector: str) -> None:
        if reference_in(selector):
            element = await self.handle(selector)
            await element.wait_for_element_state("visible")
        else:
            await self._wait_for(selector, self.timeout, only_visible=True)

    def role_of(self, selector: str) -> str | None:
        """What the latest snapshot calls the element, if the selector is a ref of Playwright's."""
        reference = reference_in(selector)
        if reference is None or reference in self.session.hidden_controls:
            return None
        return next((line.role for line in self.session.lines if line.reference == reference), None)

    async def _wait_for(self, selector: str, seconds: float, *, only_visible: bool) -> list[tuple[Frame, Locator]]:
        deadline = running_time.now() + seconds
        while not (matches := await self._matches(selector, only_visible)):
            if running_time.now() >= deadline:
                wanted = "visible element" if only_visible else "element"
                raise InvalidAction(f"No {wanted} matches {selector}")
            await asyncio.sleep(POLL_INTERVAL_S)
        return matches

    async def _matches(self, selector: str, only_visible: bool) -> list[tuple[Frame, Locator]]:
        def locate(frame: Frame) -> Locator:
            found = frame.locator(selector)
            return found.filter(visible=True) if only_visible else found

        main_frame = self.session.page.main_frame
        matches = [(main_frame, locate(main_frame))] if await locate(main_frame).count() else []
        for frame in await self.shown_frames():
            with contextlib.suppress(PlaywrightError, TimeoutError):
                async with running_time.timeout(FRAME_TIMEOUT_S):
                    if await locate(frame).count():
                        matches.append((frame, locate(frame)))
        return matches

    async def shown_frames(self) -> list[Frame]:
        """Those of the current tab that a person could see, without its main frame."""
        shown = [self.session.page.main_frame]
        for parent in shown:
            for frame in parent.child_frames:
                with contextlib.suppress(PlaywrightError, TimeoutError):
                    async with running_time.timeout(FRAME_TIMEOUT_S):
                        if frame.url and await (await frame.frame_element()).is_visible():
                            shown.append(frame)
        return shown[1:]

    async def _referred_to(self, reference: str, selector: str) -> Element:
        if reference in self.session.hidden_controls:
            frame, number = self.session.hidden_controls[reference]
            handle = await frame.evaluate_handle(scripts.HIDDEN_CONTROL, number)
            if element := handle.as_element():
                return element
        else:
            found = self.session.page.locator(f"aria-ref={reference}")
            if await found.count():
                return found
        raise InvalidAction(f"No element matches {selector}")


def reference_in(selector: str) -> str | None:
    """The reference to a snapshot's element, such as e5, if the selector is one in any of its spellings."""
    match = _REFERENCE.fullmatch(selector.strip())
    return match[1] if match else None
