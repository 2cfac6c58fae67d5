"""The actions that fill in a form. Each reads the field again afterwards, and reports what it holds."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

from playwright.async_api import ElementHandle, FilePayload
from playwright.async_api import Error as PlaywrightError
from playwright.async_api import TimeoutError as PlaywrightTimeout

from rollmill.core.errors import InvalidAction
from rollmill.environments.web import excerpts, field_values, scripts
from rollmill.environments.web.elements import MAX_ELEMENT_WAIT_S, Finder
from rollmill.environments.web.tabs import FILE_CHOOSER_OPENED

MAX_OPTIONS_LISTED = 50
MAX_VALUE_CHARS = 500
MAX_KEYSTROKES = 64
"""The end of a text is typed key by key. What comes before is pasted, which is much quicker."""

Outcome = dict[str, Any]
"""What an action adds to the observation."""

_CONTROL = (
    "element => element.matches('input, textarea, select') ? element : element.closest('label')?.control ?? element"
)
_INPUT_TYPE = "field => field.localName === 'input' ? field.type : null"
# Playwright waits for a field that is hidden or disabled, and then says so. It does not notice one that is inert.
_IS_OUT_OF_REACH = f"field.checkVisibility() && !field.matches(':disabled') && {scripts.FOCUS_STAYS_ELSEWHERE}(field)"
_TYPE_AND_REACH = f"field => [({_INPUT_TYPE})(field), {_IS_OUT_OF_REACH}]"
_VALUE = scripts.once_settled("field => field.isConnected ? field.value ?? field.innerText : null")
_LIST = """list => list.options && [
    list.multiple,
    [...list.options].map(option => [option.label, option.value, option.selected, option.matches(':disabled')]),
]"""
# A line break would press Enter, and a tab would leave the field.
_LAST_KEYSTROKES = re.compile(rf"[^\x00-\x1f\x7f]{{0,{MAX_KEYSTROKES}}}\Z")
_INVISIBLE = re.compile("[\u200b\u00ad]")  # as Playwright leaves them out of a snapshot


@dataclass(frozen=True, slots=True)
class _Option:
    label: str
    value: str
    is_selected: bool
    is_disabled: bool


@dataclass(frozen=True, slots=True)
class FormActions:
    """Each public method raises InvalidAction or Playwright's error if it fails."""

    finder: Finder

    async def type(self, selector: str, text: str) -> Outcome:
        field = await self._control(selector)
        input_type, is_out_of_reach = await field.evaluate(_TYPE_AND_REACH)
        if input_type == "file":
            raise InvalidAction("Nothing was typed: this field takes a file. Use upload")
        if is_out_of_reach:
            raise InvalidAction("Nothing was typed: this element is no field, or is behind a dialog")
        if input_type in field_values.FORMS:
            wanted = field_values.value_for(input_type, text)
            await field.fill(wanted)
        elif input_type == "number":
            wanted = text.strip()
            await field.fill(wanted)  # raises for what is no number, where keys would be dropped in silence
            await self._press_keys(field, wanted)
        else:
            wanted = text
            await self._press_keys(field, text)

        held = text
        with contextlib.suppress(PlaywrightError):  # typing may have led to another page
            held = await field.evaluate(_VALUE)
        if held is None:
            return {"result": "typed, and the page then removed the field"}
        if held == text:
            return {"result": "typed"}
        is_as_meant = _plain(str(held)) == _plain(wanted)
        result = "typed" if is_as_meant else "typed, but the field holds something else"
        return {"result": result, "value": excerpts.shortened(str(held), MAX_VALUE_CHARS)}

    async def _press_keys(self, field: ElementHandle, text: str) -> None:
        ending = _LAST_KEYSTROKES.search(text[-MAX_KEYSTROKES:])
        keys = ending[0] if ending else ""
        await field.fill(text.removesuffix(keys))
        keyboard = self.finder.session.page.keyboard
        await keyboard.type(keys)
        if not keys[-1:].isascii():  # Playwright sends no key events for what an American keyboard lacks
            with contextlib.suppress(PlaywrightError):
                for kind in ("keydown", "keyup"):
                    await field.dispatch_event(kind, {"key": keys[-1]})

    async def select(self, selector: str, wanted: str, *, is_selected: bool) -> Outcome:
        field = await self._control(selector)
        is_multiple, options = await _options_of(field)
        index = _index_of(wanted, options)
        if options[index].is_disabled:
            raise InvalidAction(f"The option {wanted!r} is disabled")
        if not (is_selected or is_multiple):
            raise InvalidAction("This list always has one option selected. Select another instead")
        others = [at for at, option in enumerate(options) if is_multiple and option.is_selected and at != index]
        await field.select_option(index=[*others, index] if is_selected else others)

        outcome: Outcome = {"result": "selected" if is_selected else "deselected"}
        with contextlib.suppress(PlaywrightError):  # the choice may have led to another page
            _, after = await _options_of(field, scripts.once_settled(_LIST))
            is_undone = len(after) == len(options) and after[index].is_selected != is_selected
            if is_undone:
                outcome["result"] += ", but the page then changed the selection"
            if is_multiple or is_undone:
                outcome["value"] = [_plain(option.label) for option in after if option.is_selected][:MAX_OPTIONS_LISTED]
        return outcome

    async def upload(self, selector: str, files: list[FilePayload]) -> Outcome:
        field = await self._control(selector)
        if await field.evaluate(_INPUT_TYPE) != "file":
            field = await self._input_behind(await self.finder.handle(selector))
        elif await field.is_disabled():
            raise InvalidAction("The element is not enabled")
        await field.set_input_files(files)
        return {"result": "attached" if files else "cleared"}

    async def _input_behind(self, button: ElementHandle) -> ElementHandle:
        """Many sites hide the input, and open its file chooser from a button."""
        session = self.finder.session
        await button.hover()  # raises with the reason, if the button is out of reach
        try:
            async with session.page.expect_file_chooser(timeout=1000 * MAX_ELEMENT_WAIT_S) as opening:
                await button.click()
        except PlaywrightTimeout:
            raise InvalidAction("Nothing was attached: the element was clicked, but asked for no file") from None
        chooser = await opening.value
        session.tabs.retract(FILE_CHOOSER_OPENED)
        return chooser.element

    async def _control(self, selector: str) -> ElementHandle:
        """The element, or the field that it is the label of."""
        element = await self.finder.handle(selector)
        control = await element.evaluate_handle(_CONTROL)
        return control.as_element() or element


async def _options_of(field: ElementHandle, script: str = _LIST) -> tuple[bool, list[_Option]]:
    """Whether several may be selected, and the options."""
    found = await field.evaluate(script)
    if not found:
        raise InvalidAction("This is not a <select> list. Click it, and then click the option")
    is_multiple, options = found
    return is_multiple, [_Option(*option) for option in options]


def _index_of(wanted: str, options: list[_Option]) -> int:
    """A label comes before a value, since the agent sees only labels."""
    labels = [_plain(option.label) for option in options]
    values = [option.value for option in options]
    for name, names in ((_plain(wanted), labels), (wanted, values)):
        places = [at for at, other in enumerate(names) if other == name]
        if places:
            return min(places, key=lambda at: options[at].is_disabled)
    raise InvalidAction(f"No option {wanted!r} among {labels[:MAX_OPTIONS_LISTED]}")


def _plain(text: str) -> str:
    """With each run of any kind of space as one ordinary space."""
    return " ".join(_INVISIBLE.sub("", text).split())
