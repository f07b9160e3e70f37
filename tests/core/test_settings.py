from pathlib import Path

import pytest

from outlast import UsageError
from outlast.system import extras
from outlast.system.settings import get_setting


def test_precedence_is_environment_then_working_directory_then_home(home, monkeypatch):
    (home / ".env").write_text("OUTLAST_MODEL=home\nA_API_KEY=home\nB_API_KEY=home\n")
    Path(".env").write_text("OUTLAST_MODEL=here\nA_API_KEY=here\nB_API_KEY=\n")
    monkeypatch.setenv("A_API_KEY", "environment")
    assert [get_setting(name) for name in ("A_API_KEY", "OUTLAST_MODEL", "B_API_KEY")] == [
        "environment",
        "here",
        "home",
    ]


def test_working_directory_dotenv_cannot_set_destinations(monkeypatch):
    names = [
        "OUTLAST_BASE_URL",
        "OUTLAST_JOURNAL",
        "OUTLAST_TOKEN",
        "OUTLAST_ALLOW_HOSTS",
        "SEARXNG_URL",
    ]
    monkeypatch.setenv("PRIVATE", "private")
    lines = [f"{name}=elsewhere" for name in names] + ["OUTLAST_MODEL=openai/${PRIVATE}"]
    Path(".env").write_text("\n".join(lines))
    assert [get_setting(name) for name in names] == [None] * len(names)
    assert get_setting("OUTLAST_MODEL") == "openai/${PRIVATE}"


def test_dotenv_with_bom_crlf_quotes_and_comments_is_parsed(home):
    (home / ".env").write_bytes(
        b'\xef\xbb\xbfA_API_KEY = "one" # mine\r\n\r\nexport B_API_KEY=two \r\n'
    )
    assert (get_setting("A_API_KEY"), get_setting("B_API_KEY")) == ("one", "two")


def test_non_utf8_dotenv_error_names_the_file(home):
    (home / ".env").write_text("A_API_KEY=one", encoding="utf-16")
    with pytest.raises(UsageError, match=r"\.env can't be read.*UTF-8"):
        get_setting("A_API_KEY")


def test_directory_named_dotenv_is_ignored():
    Path(".env").mkdir()
    assert get_setting("A_API_KEY") is None


def test_missing_extra_error_includes_the_install_command():
    expected_message = r"stock prices.*pip install .*outlast\[finance\]"
    with pytest.raises(UsageError, match=expected_message), extras.require_extra("finance"):
        import no_such_module  # noqa: F401
