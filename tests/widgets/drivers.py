"""Drive a widget from Python as its page does, or in a real page as a user does."""

from playwright.sync_api import expect

from ..lab import TIMEOUT_MS

expect.set_options(timeout=TIMEOUT_MS // 2)


def get_control(application, role):
    widgets = application.controls.widgets
    return next(widget for widget in widgets if f"tl-{role}" in getattr(widget, "_dom_classes", ()))


def get_text(application):
    return " ".join(repr(application).split())


def get_message(application):
    return get_control(application, "message").value


def send_command(application, name, *arguments):
    """Send the request that the script sends for a key or a drag in the displayed frame."""
    frame_key = [application.viewport._version, application.state.step_range.rank]
    commands = [{"name": name, "arguments": arguments, "frame_key": frame_key}]
    request = {"id": 0, "commands": commands, "version": -1, "has_painted": True}
    get_control(application, "fallback")._handle_custom_msg(request, [])


class WidgetDriver:
    def __init__(self, notebook, cell, index=0):
        self.notebook, self.page = notebook, notebook.page
        self.root = notebook.get_output(cell).locator(".tl-application").nth(index)
        self.viewport = self.root.locator(".tl-viewport:visible")

    def __call__(self, selector):
        return self.root.locator(f".tl-{selector}")

    def wait_until_ready(self, text):
        """Wait for the script to paint `text`, and focus the viewport."""
        expect(self("script .tl-viewport")).to_contain_text(text, timeout=TIMEOUT_MS)
        self.viewport.focus()
        return self

    def expect_text(self, text):
        expect(self.viewport).to_contain_text(text)

    def expect_index(self, index):
        self.expect_text(f"Observation {index} of")
        expect(self("index input")).to_have_value(str(index))

    def click_button(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()

    def press_key(self, key, expected_index):
        self.page.keyboard.press(key)
        self.expect_index(expected_index)

    def drag_pointer(self, target, start, end):
        """Drag from `start` to `end`, which are (x, y) fractions of `target`."""
        target.scroll_into_view_if_needed()
        box, mouse = target.bounding_box(), self.page.mouse
        for (x, y), change_button in (start, mouse.down), (end, mouse.up):
            mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=2)
            change_button()

    def get_row_texts(self, name):
        return self.viewport.locator("tr", has_text=name).locator("td").all_inner_texts()
