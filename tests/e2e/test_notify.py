import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.waiting import wait_for


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.tries += 1
        if not (down := self.server.down):
            self.server.posts.append((self.path, self.headers, body))
        self.send_response(503 if down else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hook) as server:
        server.posts, server.tries, server.down = [], 0, False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_slack_ntfy_and_a_command_hear_of_a_runs_end(user, hook):
    heard = user.folder / "heard"
    user.config["notify"] = [
        {"webhook": f"{hook.url}/slack"},
        {"webhook": f"{hook.url}/topic", "format": "ntfy"},
        {"command": f'{{ echo "$FLEETD_EVENT $FLEETD_NAME"; cat; }} >{heard}.new; mv {heard}.new {heard}'},
    ]
    user.configure()
    user.grid(name="<!channel> $(id) é")
    user.submit()
    wait_for(lambda: len(hook.posts) == 2 and heard.exists())
    (_, _, slack), (_, headers, ntfy) = sorted(hook.posts, key=lambda post: post[0])
    rest = f"$(id) é (run {user.status()['run']}) ended as done, with 2 of 2 cells done."
    assert json.loads(slack)["text"] == f"&lt;!channel&gt; {rest}"
    assert (ntfy, headers["Title"]) == (f"<!channel> {rest}", "fleetd: ended")
    first, second = heard.read_text().splitlines()
    assert (first, json.loads(second)["state"]) == ("ended <!channel> $(id) é", "done")


@pytest.mark.slow
def test_a_notice_outlives_an_outage_and_a_crash_and_its_address_stays_secret(user, hook):
    hook.down, user.config["notify"] = True, {"webhook": f"{hook.url}/T0KEN"}
    user.configure()
    assert "the webhook at 127.0.0.1" in user("doctor", "--provider", "local", "--notify", code=1).stdout
    user.grid(1, setup="false", pods={"max": 1})
    user.submit(code=1)
    wait_for(lambda: hook.tries > 2)
    user.kill_daemon()
    hook.down = False
    user("status")
    ((_, _, body),) = wait_for(lambda: hook.posts)
    assert (json.loads(body)["event"], json.loads(body)["state"]) == ("halted", "failed")
    assert "not delivered" in (log := user.home.log.read_text()) and "T0KEN" not in log


@pytest.mark.slow
def test_a_notice_waits_for_a_mistake_in_the_config_to_be_put_right(user, hook):
    user.config["notify"] = {"webhook": hook.url}
    user.grid(1, "sleep 600")
    user.submit("--detach")
    user.home.config.write_text("notfy: {}")
    user("cancel")
    wait_for(lambda: "waits for the config" in user.home.log.read_text())
    user.configure()
    assert json.loads(wait_for(lambda: hook.posts)[0][2])["state"] == "cancelled"


@pytest.mark.parametrize(
    ("notify", "advice"),
    [
        ({"webhok": "https://x.test/T0KEN"}, 'did you mean "webhook"'),
        ({"webhook": "x.test/T0KEN"}, "begins with https://"),
        ({"format": "ntfy"}, 'needs a "webhook" or a "command"'),
        ("https://x.test/T0KEN", "notify"),
    ],
)
@pytest.mark.slow
def test_a_mistake_in_notify_is_named(user, notify, advice):
    user.config["notify"] = notify
    user.configure()
    user.grid()
    assert advice in (said := user.submit(code=2).stderr) and "T0KEN" not in said
