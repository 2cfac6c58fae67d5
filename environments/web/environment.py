"""The `web` environment: its settings, its episodes, and whose fault a failure is."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Awaitable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

from playwright.async_api import BrowserContext, Page
from playwright.async_api import Error as PlaywrightError

from rollmill.core.errors import ConfigError, InvalidAction, RollmillError, suggest
from rollmill.core.execution import running_time
from rollmill.core.execution.shared_resources import shared
from rollmill.environments.blocking import BlockingForm
from rollmill.environments.defaults import set_defaults
from rollmill.environments.goals import AsyncGoalEnvironment, with_goal
from rollmill.environments.sandbox.workspace import check_files
from rollmill.environments.values import Artifacts, Observation, Task
from rollmill.environments.web import access, addresses, excerpts, observations, scripts, storage_state
from rollmill.environments.web.browser import ENGINES, LaunchOptions, SharedBrowser
from rollmill.environments.web.declared_actions import COORDINATE_ACTIONS, Controls, DeclaredActions
from rollmill.environments.web.elements import Finder
from rollmill.environments.web.files import Files, files_in
from rollmill.environments.web.forms import FormActions
from rollmill.environments.web.gateway import Gateway
from rollmill.environments.web.page_actions import PageActions
from rollmill.environments.web.playwright_errors import summarize
from rollmill.environments.web.pointer import PointerActions
from rollmill.environments.web.repeatable import Repeatable, start_time_of
from rollmill.environments.web.session import Session, ViewOptions
from rollmill.environments.web.tabs import Tabs
from rollmill.environments.wiring import Wiring

MAX_TIMEOUT_S = 86_400
MAX_URL_CHARS_IN_ERRORS = 200

_NO_PAGE = "there is no page before reset, or after close"


@dataclasses.dataclass(frozen=True, slots=True)
class _Services:
    """What an environment shares with the others on its event loop."""

    browser: SharedBrowser
    gateway: Gateway


# A run builds this class in its actors. Its docstring, and those of its actions, are prompts that models read.
class AsyncWebEnvironment(DeclaredActions, AsyncGoalEnvironment):
    """You use a web browser. After each action you see the page's url, title and text content, and a snapshot of its
    elements. To act on an element, give its ref from the latest snapshot, such as e5, as the selector.
    """

    name = "web"
    uses_global_random = False
    episodes_per_actor = 8
    cpus_per_actor = 2  # one browser on two cores does more than a browser on each
    _probe = scripts.NO_PROBE
    """A JavaScript function that runs just before each observation. A subclass finds its result in the session."""

    def __init__(
        self,
        start_url: str = "about:blank",
        headless: bool = True,
        browser_type: str = "chromium",
        *,
        site: str | Path | None = None,
        allowed_hosts: list[str] | None = None,
        screenshots: bool = False,
        viewport: tuple[int, int] = (1280, 720),
        dialogs: str = "accept",
        timeout: float = 15,
        max_text: int = 10_000,
        executable: str | Path | None = None,
        accept_statuses: list[int] | None = None,
        storage_state: str | Path | dict[str, Any] | None = None,
        http_headers: dict[str, str] | None = None,
        http_header_hosts: list[str] | None = None,
        proxy: str | None = None,
        proxy_resolves_names: bool = False,
        uploads: str | Path | None = None,
        coordinates: bool = False,
        marks: bool = False,
        deterministic: bool = False,
        start_time: str | None = None,
    ) -> None:
        _require_one_of("browser_type", browser_type, ENGINES)
        _require_one_of("dialogs", dialogs, ("accept", "dismiss"))
        access.require_host_rules("allowed_hosts", allowed_hosts)
        access.require_host_rules("http_header_hosts", http_header_hosts)
        if not (0 < timeout < MAX_TIMEOUT_S and max_text > 0 and len(viewport) == 2 and min(viewport) > 0):
            raise ConfigError("timeout, max_text and viewport's width and height must be positive, and finite")
        if start_time is not None and not deterministic:
            raise ConfigError("start_time needs deterministic: true")
        self.site = access.folder("site", site)
        self.uploads = access.folder("uploads", uploads)
        self.start_url = start_url
        if self.site and start_url == addresses.BLANK_PAGE:
            self.start_url = addresses.SITE
        first_url = self._start_url_for({})  # raises if it is not valid

        self.headless = headless
        self.browser_type = browser_type
        self.allowed_hosts = None if allowed_hosts is None else tuple(allowed_hosts)
        self.screenshots = screenshots or marks
        self.viewport = viewport
        self.dialogs = dialogs
        self.timeout = timeout
        self.max_text = max_text
        self.accept_statuses = access.statuses(accept_statuses)
        self.coordinates = coordinates
        self.marks = marks
        self.deterministic = deterministic
        readable_folders = [folder for folder in (self.site, self.uploads) if folder]
        set_defaults(self, agent_folders=readable_folders)
        if not coordinates:
            self._withhold(COORDINATE_ACTIONS)

        self._start_time = start_time_of(start_time)
        self._uploads = files_in(self.uploads) if self.uploads else {}
        self._proxy = access.outside_proxy(proxy, resolves_names=proxy_resolves_names, allowed_hosts=allowed_hosts)
        self._login = access.Login(storage_state, http_header_hosts, readable_folders, browser_type == "chromium")
        self._login.state_for({})  # raises if it is not valid
        headers = self._login.headers(http_headers, first_url)
        for one in headers:
            one.remember_secrets()
        self._launch_options = LaunchOptions(browser_type, headless, Path(executable) if executable else None, headers)
        self._exit_stack = contextlib.AsyncExitStack()
        self._episode_stack = contextlib.AsyncExitStack()
        self._repeatable: Repeatable | None = None
        self._files = Files({}, {}, {})
        self._services: _Services | None = None
        self._session: Session | None = None
        self._last_url = self.start_url
        self._last_title = ""

    @property
    def page(self) -> Page:
        """Playwright's async page for the current tab, for graders."""
        if self._session is None:
            raise RollmillError(_NO_PAGE)
        try:
            asyncio.get_running_loop()
        except RuntimeError:  # or its methods would return coroutines, which compare unequal to everything
            raise RollmillError("the page is Playwright's async one, so only an async function can use it") from None
        return self._session.page

    async def preflight_run(self) -> None:
        """Launch the browser. The driver calls this before a run. Raises ConfigError if no browser is installed."""
        services = await self._acquire_services()
        await services.browser.ready()
        if self._login.state is not None:
            await self._open_context({})

    def preflight_task(self, task: Task) -> None:
        """Raise ConfigError if the task's page, login or files are not valid. The driver calls this before a run."""
        self._login.headers(task.get("http_headers"), self._start_url_for(task))
        if task.get("storage_state"):
            self._login.state_for(task)
        check_files(task.get("files") or {})

    async def reset(self, *, seed: int | None = None, task: Task | None = None) -> Observation:
        """Open the start page in a new browser context. Raises RollmillError if it cannot be opened."""
        task = task or {}
        self.preflight_task(task)
        url = self._start_url_for(task)
        context = await self._open_context(task)
        async with self._deadline(), self._blaming_the_proxy():
            await self._open_session(context, seed, task)
            status = await self._open_start_page(url)
            first = await self._observe(await self._begin(seed, task, status))
        # A script may have led on to another page.
        self._require_accepted(first.data.get("status"), url)
        if self._last_url.startswith(addresses.ERROR_PAGE):
            raise RollmillError(f"the start page {_brief(url)} led to a page that could not be loaded")
        return first

    async def collect_artifacts(self) -> Artifacts:
        """The files that the episode has downloaded."""
        if self._session is None:
            return {}
        downloads = self._session.tabs.downloads
        await downloads.finish()
        return dict(downloads.files)

    async def close(self) -> None:
        """Close the episode's tabs. The browser and the proxy stop when their last user has closed."""
        self._tracked.current_observation = None  # the page is gone, so another step must begin with a reset
        try:
            await self._close_session()
        finally:
            self._services = None
            await self._exit_stack.aclose()

    def get_status(self) -> dict[str, Any]:
        return {"url": self._last_url, "title": self._last_title, "steps": self.get_state().step_count}

    def _start_url_for(self, task: Task) -> str:
        """Raises ConfigError if it is not valid. A subclass may override this, and `__init__` already calls it."""
        written = str(task.get("url") or self.start_url)
        if written.startswith("data:"):
            return written
        base_url = addresses.SITE if self.site else addresses.BLANK_PAGE
        try:
            return addresses.destination(written, base_url)
        except InvalidAction:
            advice = "To use local files, name their folder in the setting site"
            raise ConfigError(f'an episode must start at an http or https URL, not "{written}". {advice}') from None

    async def _begin(self, seed: int | None, task: Task, status: int | None) -> dict[str, Any]:
        """What the first observation has before the page. `reset` calls this on the start page."""
        data = {"files": self._files.names(), "status": status}
        return with_goal({key: value for key, value in data.items() if value}, task)

    def _withhold(self, names: Sequence[str]) -> None:
        """Do not offer these actions. A subclass's own action of such a name stays."""
        withheld = [DeclaredActions.__dict__[name].__rollmill_action__ for name in names]
        offered = {name: declared for name, declared in self._declarations.items() if declared not in withheld}
        self._declarations = offered  # type: ignore[misc]

    async def _acquire_services(self) -> _Services:
        if self._services is None:
            options = self._launch_options
            rules = (self.allowed_hosts, self.site, self._proxy)
            shared_browser = shared(options, lambda: SharedBrowser.running(options))
            shared_gateway = shared(rules, lambda: Gateway.running(*rules))
            browser = await self._exit_stack.enter_async_context(shared_browser)
            gateway = await self._exit_stack.enter_async_context(shared_gateway)
            self._services = _Services(browser, gateway)
        return self._services

    async def _open_context(self, task: Task) -> BrowserContext:
        """A new context for the episode, with the task's login. It is closed with the episode."""
        await self._close_session()
        services = await self._acquire_services()
        browser = services.browser
        state = self._login.state_for(task)
        if own_headers := self._login.headers(task.get("http_headers"), self._start_url_for(task)):
            own_headers[0].remember_secrets()
            # Headers are added for a whole browser, so other episodes cannot share this one.
            options = dataclasses.replace(self._launch_options, headers=self._launch_options.headers + own_headers)
            browser = await self._episode_stack.enter_async_context(SharedBrowser.running(options))
        context = await browser.new_context(services.gateway.url, self.viewport)
        self._episode_stack.push_async_callback(browser.close_context, context)
        context.set_default_timeout(self.timeout * 1000)
        if state:
            async with self._deadline():
                await storage_state.apply(state, context)
        return context

    async def _open_session(self, context: BrowserContext, seed: int | None, task: Task) -> None:
        await context.add_init_script(scripts.WATCH)
        if self.deterministic:
            self._repeatable = Repeatable(context, seed, self._start_time)
            await self._repeatable.begin()
        is_chromium = self._launch_options.is_chromium
        tabs = Tabs(context, accepts_dialogs=self.dialogs == "accept", is_chromium=is_chromium, timeout=self.timeout)
        await tabs.open_blank()
        view_options = ViewOptions(self.viewport, self.max_text, self.coordinates, self.marks, self._probe)
        self._session = Session(tabs, view_options)
        self._files = Files(task, self._uploads, tabs.downloads.files)

    async def _close_session(self) -> None:
        self._session = None
        await self._episode_stack.aclose()

    async def _open_start_page(self, url: str) -> int | None:
        try:
            status = await self._controls.page.open(url)
        except (InvalidAction, PlaywrightError) as error:
            raise RollmillError(f"the start page {_brief(url)} could not be opened: {summarize(error)}") from None
        self._require_accepted(status, url)
        return status

    def _require_accepted(self, status: int | None, url: str) -> None:
        """A policy that is shown an error in place of its task would score zero through no fault of its own."""
        if status is not None and status >= HTTPStatus.BAD_REQUEST and status not in self.accept_statuses:
            advice = f"If the task is meant to start there, set accept_statuses: [{status}]"
            raise RollmillError(f"the start page {_brief(url)} answered with HTTP {status}. {advice}")

    @property
    def _controls(self) -> Controls:
        if self._session is None or self._services is None:
            raise RollmillError(_NO_PAGE)
        finder = Finder(self._session, self.timeout)
        page_actions = PageActions(finder, self._services.gateway, self._files, self.max_text)
        return Controls(page_actions, PointerActions(finder, self.viewport), FormActions(finder), self._session.tabs)

    @contextlib.asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        """For the calls that ignore Playwright's own timeouts, as on a page that never yields."""
        limit = 3 * self.timeout + 5
        try:
            async with running_time.timeout(limit):
                yield
        except TimeoutError:
            raise RollmillError(f"the page did not respond for {limit:g} s") from None

    async def _act(self, data: dict[str, Any], doing: Awaitable[object], key: str = "result") -> Observation:
        """Act once, then observe. The observation begins with `data`, and has what `doing` returns under `key`.

        A failed action is the policy's mistake only if the page can still be read. Otherwise `_observe` raises.
        """
        paused_before = running_time.paused_seconds()
        async with self._deadline(), self._blaming_the_proxy():
            try:
                if self._repeatable:
                    await self._repeatable.tick()
                outcome = await doing
                data = data | (outcome if isinstance(outcome, dict) else {key: outcome})
            except (InvalidAction, PlaywrightError) as error:
                if running_time.paused_seconds() - paused_before > self.timeout / 2:  # the browser's timers count that
                    raise RollmillError("the run was paused during an action, which may be why it failed") from error
                data = {"error": summarize(error), **data}
            return await self._observe(data, screenshot=data["action"] == "screenshot")

    def _blaming_the_proxy(self) -> contextlib.AbstractAsyncContextManager[None]:
        assert self._services
        return self._services.gateway.requiring_the_proxy()

    async def _observe(self, data: dict[str, Any], *, screenshot: bool = False) -> Observation:
        """`data`, followed by the page. A subclass may add a reward. Raises RollmillError if the page is unreadable."""
        assert self._session
        view = await self._session.look(with_screenshot=screenshot or self.screenshots, after_action="action" in data)
        observation = observations.of(view, data, self.max_text)
        self._last_url = observation.data["url"]
        self._last_title = observation.data["title"]
        return observation


def _brief(url: str) -> str:
    return excerpts.head(url, MAX_URL_CHARS_IN_ERRORS)


def _require_one_of(setting: str, value: str, known: Sequence[str]) -> None:
    if value not in known:
        raise ConfigError(f'unknown {setting} "{value}". {suggest(str(value), known)}')


class WebEnvironment(BlockingForm):
    """The blocking form of `AsyncWebEnvironment`, for the user's own process. It takes that class's docstring."""

    _wiring = Wiring(AsyncWebEnvironment, node_settings=("executable",))
