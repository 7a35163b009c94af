"""Which hosts a request's URLs may reach, with servers and a resolver in a network of their own."""

import json
import os
import subprocess
import sys

import pytest

import private_network
from harness import PATIENCE
from isolated import ISOLATED
from private_network import LINK_LOCAL, LOOPBACK, PRIVATE, PUBLIC

pytestmark = pytest.mark.network

NOT_PUBLIC, NOT_LISTED = "is not a public address", "is not among --allowed-media-domains"


def check(expected, *flags):
    """Each place has a part of its outcome, and the addresses that were reached for it."""
    words = [*ISOLATED, sys.executable, private_network.__file__, json.dumps(list(expected)), *flags]
    direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    done = subprocess.run(words, env=direct, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 0, done.stderr
    for (place, (outcome, reached)), right in zip(json.loads(done.stdout).items(), expected.values(), strict=True):
        assert right[0] in outcome and reached == right[1], (place, outcome, reached)


def test_only_public_addresses_are_reached_by_default():
    spellings = [
        PRIVATE,
        LINK_LOCAL,
        LOOPBACK,
        "localhost",
        "private.test",
        "both.test",
        "[::ffff:10.0.0.1]",
        "167772161",
    ]
    expected = {f"{host}/": (NOT_PUBLIC, []) for host in spellings}
    expected |= {f"public.test/to/{host}": (NOT_PUBLIC, [PUBLIC]) for host in spellings}
    expected |= {"public.test/": ("taken", [PUBLIC]), f"public.test/to/{PUBLIC}": ("taken", [PUBLIC] * 2)}
    # The name is public at the first look-up, and private at the second.
    check(expected | {"changing.test/to/changing.test": (NOT_PUBLIC, [PUBLIC])})


def test_a_list_admits_its_hosts_and_no_others():
    expected = {"private.test/": ("taken", [PRIVATE]), "public.test/": (NOT_LISTED, [])}
    check(
        expected | {f"private.test/to/{LINK_LOCAL}": (NOT_LISTED, [PRIVATE])}, "--allowed-media-domains", "private.test"
    )
