"""Takes the agent's view of its current tab."""

import asyncio
import contextlib
from dataclasses import dataclass, field
from typing import Any

from playwright.async_api import Error as PlaywrightError
from playwright.async_api import Frame, Page
from playwright.async_api import TimeoutError as PlaywrightTimeout

from rollmill.core.errors import RollmillError
from rollmill.environments.web import addresses, scripts, snapshots
from rollmill.environments.web.page_text import Reading, TextReader
from rollmill.environments.web.tabs import Tabs

MAX_READ_ATTEMPTS = 20
READ_RETRY_DELAY_S = 0.1
LATE_DOWNLOAD_TIMEOUT_S = 1.0


@dataclass(frozen=True, slots=True)
class ViewOptions:
    """What the settings say of the agent's view."""

    viewport: tuple[int, int]
    max_text: int
    shows_boxes: bool
    draws_marks: bool
    probe: str
    """A JavaScript function that runs just before the page is read."""


@dataclass(slots=True)
class PageView:
    """What the agent is shown of the browser. Only the snapshot has been cut to size."""

    url: str
    title: str
    content: str
    snapshot: str
    image: bytes | None
    tabs: list[str] = field(default_factory=list)
    """The URL of each open tab."""
    current_tab: int = 0
    status: int | None = None
    """The HTTP status, if this is the first view of the document."""
    stopped_form: tuple[str, str] | None = None
    """The field at which the browser's validation has stopped a form, and its message."""
    events: list[str] = field(default_factory=list)
    """What has happened since the last view, such as new tabs, dialogs and downloads."""


class Session:
    """One episode's tabs, and its latest snapshot. The web environment makes one at each reset, on its event loop."""

    def __init__(self, tabs: Tabs, options: ViewOptions) -> None:
        self.tabs = tabs
        self.probe_result: Any = None
        self.lines: list[snapshots.Line] = []
        """The whole of the latest snapshot."""
        self.hidden_controls: dict[str, tuple[Frame, int]] = {}
        """For the latest snapshot's refs that are not Playwright's: the frame, and the control's number in it."""
        self._options = options
        self._read_script = scripts.reading(options.probe)
        self._was_long = False
        self._never_loads: tuple[Page, str] | None = None  # a tab, and the URL at which waiting for it timed out

    @property
    def page(self) -> Page:
        return self.tabs.current

    async def look(self, *, with_screenshot: bool, after_action: bool) -> PageView:
        """Reads the current tab, and reads it again if it changes meanwhile. The action before is never repeated.

        Raises RollmillError if the page cannot be read, and Playwright's error if the browser is dead.
        """
        view = None
        attempts = 0
        readings: list[tuple[Frame, Reading]] = []  # of all attempts, since a page tells some things only once
        while view is None:
            attempts += 1
            is_last = attempts == MAX_READ_ATTEMPTS
            await self.tabs.follow()
            reader = TextReader(settles=after_action, has_new_download=self.tabs.has_new_download)
            try:
                view = await self._read(reader, with_screenshot=with_screenshot, is_last=is_last)
            except PlaywrightError as error:
                if is_last or self.page in self.tabs.crashed:
                    first_line = error.message.partition("\n")[0]
                    raise RollmillError(f"the page could not be read: {first_line}") from None
                await asyncio.sleep(READ_RETRY_DELAY_S)
            readings += reader.readings
        await self._add_consequences(view, readings)
        return view

    async def _read(self, reader: TextReader, *, with_screenshot: bool, is_last: bool) -> PageView | None:
        """None if the page was loading or changing, unless this is the last attempt."""
        page = self.page
        url = page.url
        reading = await reader.read(page.main_frame, self._read_script)
        self.probe_result = reading.probe_result
        if not is_last:
            # Chromium holds the next reading back until a page that has been asked for is there.
            if self.tabs.have_changed() or page.url != url or reading.departure == "page":
                return None
            if not reading.is_loaded and self._never_loads != (page, url):
                await self._wait_for_load(page)
                return None
        content = await reader.with_frames(page.main_frame, reading.pieces)
        snapshot = await self._take_snapshot(page, dict(reader.readings))
        image = await self._take_screenshot(page) if with_screenshot else None
        if not is_last and (page.url != url or self.tabs.have_changed()):
            return None
        if page.url != url:
            url = reading.url
            self.tabs.note("The page was still changing its address, so the snapshot may be of the next one")
        return PageView(url, reading.title, content, snapshot, image)

    async def _wait_for_load(self, page: Page) -> None:
        try:
            await page.wait_for_load_state()
        except PlaywrightTimeout:  # a slow image is no reason to show nothing, nor to wait again
            self._never_loads = (page, page.url)
            self.tabs.note("The page has not finished loading")

    async def _take_snapshot(self, page: Page, readings: dict[Frame, Reading]) -> str:
        options = self._options
        hidden = self._list_hidden_controls(page, readings)

        async def take(*, with_boxes: bool) -> bool:
            """Returns whether it is too long."""
            snapshot = await page.aria_snapshot(mode="ai", boxes=with_boxes)
            self.lines = snapshots.parse("\n".join([snapshot, *hidden]), shows_boxes=options.shows_boxes)
            return len(snapshots.whole(self.lines)) > options.max_text

        # Boxes cost time, and a snapshot that fits needs none.
        with_boxes = options.shows_boxes or options.draws_marks or self._was_long
        self._was_long = await take(with_boxes=with_boxes)
        if self._was_long and not with_boxes:
            await take(with_boxes=True)
        return snapshots.around_the_screen(self.lines, options.viewport, options.max_text)

    def _list_hidden_controls(self, page: Page, readings: dict[Frame, Reading]) -> list[str]:
        """Gives each a ref, and returns their lines for the snapshot."""
        self.hidden_controls = {}
        lines = []
        for frame in page.frames:
            controls = readings[frame].hidden_controls if frame in readings else []
            for number, control in enumerate(controls):
                reference = f"c{len(self.hidden_controls) + 1}"
                self.hidden_controls[reference] = (frame, number)
                states = ["checked"] if control.is_checked else []
                if control.is_disabled:
                    states.append("disabled")
                states.append(f"ref={reference}")
                box = control.box if frame is page.main_frame else None
                lines.append(snapshots.written(control.role, control.name, states, box))
        return lines

    async def _take_screenshot(self, page: Page) -> bytes:
        marks = snapshots.marks(self.lines, self._options.viewport) if self._options.draws_marks else []
        if not marks:
            return await page.screenshot(animations="disabled")
        canvas = await page.evaluate_handle(scripts.DRAW_MARKS, [[reference, list(box)] for reference, box in marks])
        try:
            return await page.screenshot(animations="disabled")
        finally:
            with contextlib.suppress(PlaywrightError):
                await canvas.evaluate("canvas => canvas.remove()")

    async def _add_consequences(self, view: PageView, readings: list[tuple[Frame, Reading]]) -> None:
        """Completes the view with what the action has led to, beside what the page now shows."""
        main_frame = self.page.main_frame
        departures: dict[Frame, str] = {}
        for frame, reading in readings:
            view.stopped_form = reading.stopped_form or view.stopped_form
            if reading.is_new:
                departures.pop(frame, None)
                if frame is main_frame:
                    view.status = reading.status
            if reading.departure:
                departures[frame] = reading.departure

        has_stayed = any(frame in self.page.frames for frame in departures)  # so the answer may be a file
        if "download" in departures.values():
            if not await self.tabs.wait_for_download():
                self.tabs.note("A download was asked for, but has not begun")
        elif has_stayed and not await self.tabs.wait_for_download(LATE_DOWNLOAD_TIMEOUT_S):
            self.tabs.note("Another page was asked for, but none has come")
        await self.tabs.downloads.finish()

        if view.url.startswith(addresses.ERROR_PAGE):
            self.tabs.note("The page could not be loaded")
        if any(frame is main_frame and reading.content_type == "application/pdf" for frame, reading in readings):
            self.tabs.note("This tab shows a PDF, whose text cannot be read. Use back to leave it")
        view.tabs = [page.url for page in self.tabs.pages]
        view.current_tab = self.tabs.pages.index(self.page)
        view.events = self.tabs.take_events()
