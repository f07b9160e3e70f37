"""The address policy, as a pure function: nothing here opens a connection."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast.core.errors import UsageError
from outlast.net.address_policy import get_configured_policy, is_public, parse_policy

PUBLIC = "8.8.8.8 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
NOT_PUBLIC = """
    0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.31.0.1
    192.168.1.1 224.0.0.1 255.255.255.255 :: ::1 [::1] ::127.0.0.1 ::ffff:127.0.0.1 ::ffff:a00:1
    64:ff9b::a9fe:a9fe 64:ff9b:1::808:808 2002:7f00:1:: 2001::1 fd00:ec2::254 fe80::1%eth0 ff02::1
    example.com 2130706433 0177.0.0.1 127.1
"""


@pytest.mark.parametrize("address", PUBLIC.split())
def test_public_address_is_recognized(address):
    assert is_public(address)


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_non_public_address_is_recognized(address):
    assert not is_public(address)


@given(st.ip_addresses(v=4))
def test_ipv4_address_embedded_in_ipv6_is_classified_identically(ip):
    assert is_public(f"::ffff:{ip}") == is_public(f"64:ff9b::{ip}") == is_public(str(ip))
    assert ip.is_global or not is_public(str(ip))


@pytest.mark.parametrize(
    ("allow", "host", "port", "address", "permitted"),
    [
        ("", "example.com", 443, "8.8.8.8", True),
        ("", "example.com", 443, "127.0.0.1", False),
        ("localhost", "LOCALHOST.", 1, "127.0.0.1", True),
        ("localhost", "localhost.evil.example", 80, "127.0.0.1", False),
        ("127.0.0.1", "evil.example", 80, "127.0.0.1", False),
        ("a.example, Localhost:8000 ,", "localhost", 8000, "::1", True),
        ("localhost:8000", "localhost", 8001, "::1", False),
        ("http://localhost:8000/", "localhost", 8000, "::1", True),
        ("::1", "0:0::1", 80, "::1", True),
        ("[::1]:80", "::1", 80, "::1", True),
        ("[::1]:80", "::1", 81, "::1", False),
        ("*.corp.example", "wiki.corp.example", 80, "10.0.0.1", True),
        (".corp.example", "wiki.corp.example", 80, "10.0.0.1", True),
        ("*.corp.example", "evilcorp.example", 80, "10.0.0.1", False),
        ("10.1.0.0/16", "wiki", 80, "10.1.2.3", True),
        ("10.1.0.0/16", "wiki", 80, "10.2.2.3", False),
        ("*", "anything", 80, "10.2.2.3", True),
    ],
)
def test_allow_list_decides_which_connections_are_permitted(allow, host, port, address, permitted):
    assert parse_policy(allow).permits_connection(host, port, address) is permitted


@pytest.mark.parametrize("allow", ["a;b", "localhost:99999", "localhost/admin", "*corp.example"])
def test_invalid_entry_is_rejected(allow):
    with pytest.raises(UsageError, match="OUTLAST_ALLOW_HOSTS"):
        parse_policy(allow)


def test_env_file_in_the_working_directory_cannot_allow_hosts(home):
    Path(".env").write_text("OUTLAST_ALLOW_HOSTS=*\n")
    (home / ".env").write_text("OUTLAST_ALLOW_HOSTS=wiki\n")
    assert get_configured_policy().hosts == (("wiki", None),)
