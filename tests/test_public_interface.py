"""Programs that were written against a release keep working."""

import httpx

from scripts.public_interface import RELEASED, public_interface


def test_no_released_name_argument_flag_route_or_setting_has_disappeared():
    released = set(RELEASED.read_text().splitlines())
    assert {line.split()[0] for line in released} == {"python", "command", "route", "option", "config"}
    assert sorted(released - public_interface()) == []


def test_the_routes_outside_the_schema_are_there(server):
    for path in ("", "dashboard/main.js", "openapi.json"):
        assert httpx.get(server.url.removesuffix("v1/") + path).status_code == 200
