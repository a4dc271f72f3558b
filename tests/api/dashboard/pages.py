"""Locators and steps that the dashboard's tests share."""

from tests.servers import ok, text_item

KEYS = {"alice": "key-of-alice", "bob": "key-of-bob"}
MARKUP = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script><b>bold</b> &amp;'


def chart(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True))


def option(page, name):
    return page.locator(".options div", has=page.get_by_text(name, exact=True)).locator("dd")


def accept_dialog(page, button):
    """Clicks a button, accepts the question that it asks, and returns that question."""
    questions = []
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept()))
    page.get_by_role("button", name=button).click()
    return questions[0]


def post_rewards(server, run, rewards, texts=None, **body):
    batch = map(text_item, texts or [f"fox {number}" for number in range(len(rewards))], rewards)
    ok(server.grpo("step", job_id=run.job_id, batch=list(batch), **body))
    run.update_model()


def wait_for_two_refreshes(page):
    for _ in range(2):
        page.wait_for_event(
            "response", lambda response: "/v1/runs?" in response.url or response.url.endswith("/v1/runs")
        )
