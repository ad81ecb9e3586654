"""Signing in and staying signed in, which rest on what differs most between browsers."""

import json
import shutil

import pytest
from marionette_driver.marionette import Marionette

from tests.project import eventually

FIREFOX = shutil.which("firefox-esr")
pytestmark = pytest.mark.skipif(not FIREFOX, reason="firefox-esr is not installed")


@pytest.fixture
def firefox(project):
    """Drive a headless Firefox that can reach nothing but the loopback address."""
    preferences = {
        "marionette.port": 0,
        # No name is resolved, and other addresses go to a proxy whose socket does not exist.
        "network.dns.disabled": True,
        "network.trr.mode": 5,
        "network.proxy.type": 1,
        "network.proxy.socks": (project.root / "no-proxy").as_uri(),
        "network.proxy.socks_port": 1,
        "network.proxy.failover_direct": False,
        "network.proxy.allow_bypass": False,
        "network.captive-portal-service.enabled": False,
        "network.connectivity-service.enabled": False,
        # These only save time.
        "dom.ipc.processPrelaunch.enabled": False,
        "browser.startup.homepage_override.mstone": "ignore",
        "browser.newtabpage.enabled": False,
    }
    profile = project.root / "profile"
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in preferences.items())
    project.write({"user.js": "".join(lines)}, profile)
    project.spawn(FIREFOX, "--headless", "--marionette", "--profile", str(profile))
    port = profile / "MarionetteActivePort"
    client = Marionette(port=eventually(lambda: port.exists() and port.read_text(), "its start"))
    client.start_session({"timeouts": {"implicit": 100_000}})
    yield client
    client.delete_session()


@pytest.mark.long
def test_a_reload_and_a_second_tab_stay_signed_in(project, serve, firefox):
    def find(selector):
        return firefox.find_element("css selector", selector)

    project.engine("ann")
    project.configure(fleet=["ann"], check="make test")
    firefox.navigate(serve().link)
    assert "Nothing needs you" in find(".page").text
    firefox.find_element("link text", "New run").click()
    find("[name=task]").send_keys("Greet")
    # The first sign-in installs the service worker, which holds the token during a reload.
    is_held = "return navigator.serviceWorker.getRegistration('static/').then(one => !!one?.active)"
    eventually(lambda: firefox.execute_script(is_held, sandbox=None))

    firefox.refresh()

    assert find("[name=task]").get_property("value") == "Greet"
    address = firefox.get_url()
    firefox.switch_to_window(firefox.open(type="tab")["handle"])
    firefox.navigate(address)
    assert "make test" in find(".settings").text
