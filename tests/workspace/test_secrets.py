"""Secrets in a workspace's files, and credential files. Every credential here is fake."""

import os
import re
import subprocess
import sys

import pytest

from outlast import Agent, Runtime
from outlast.core.errors import ToolError
from outlast.system import redaction
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.support.agents import create_tool_call, get_last_request, list_call_results
from tests.support.environment import require_executable
from tests.workspace.support import open_workspace, requires_posix, requires_sandbox

KEY, OTHER_KEY = "sk_test_Zq81LmXw03RtPv57Hk", "sk_test_Bn46CdYe92SuQw18Jm"
CONFIG = f'DEBUG = True\nKEY = "{KEY}"\nclient = connect("{KEY}", timeout=5)\n'
DISPLAYED_CONFIG = CONFIG.replace(KEY, "[masked]")


@pytest.fixture(autouse=True)
def clear_registered_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", frozenset())


@pytest.fixture
def config_path(root):
    redaction.register_credentials(KEY, OTHER_KEY)
    (root / "config.py").write_text(CONFIG)
    return root / "config.py"


def run_calls(root, *calls):
    agent = Agent("coder", ScriptedModel(*calls, "Done."), [workspace(root)])
    agent.run("Go")
    return list_call_results(get_last_request(agent))


def commit_all(root):
    git = [
        require_executable("git"),
        "-C",
        root,
        "-c",
        "user.name=A",
        "-c",
        "user.email=a@example.com",
    ]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "First"]):
        subprocess.run([*git, *arguments], check=True)


def test_reading_and_rewriting_a_file_keeps_its_secrets(root, config_path):
    def build_rewrite_call(request):
        content = re.sub(r"(?m)^\d+\t", "", request.turns[-1].results[0].text)
        content = f"import os\n{content.replace('True', 'False')}\nPORT = 80\n"
        return create_tool_call("write_file", path="config.py", content=content)

    read_result, _ = run_calls(
        root, create_tool_call("read_file", path="config.py"), build_rewrite_call
    )
    assert KEY not in read_result.text
    assert config_path.read_text() == f"import os\n{CONFIG.replace('True', 'False')}PORT = 80\n"


def test_placeholder_is_not_expanded_in_another_file_or_a_command(root, config_path):
    _, *results = run_calls(
        root,
        create_tool_call("read_file", path="config.py"),
        create_tool_call("write_file", path="copy.py", content=DISPLAYED_CONFIG),
        create_tool_call("write_file", path="[masked].txt", content=""),
        create_tool_call("run_command", command="echo [masked] > copy.py"),
    )
    assert [result.failed for result in results] == [True] * 3
    assert list(root.iterdir()) == [config_path]


@pytest.mark.parametrize(
    "content",
    [
        DISPLAYED_CONFIG + 'URL = "https://example.com/?key=[masked]"\n',
        DISPLAYED_CONFIG + 'KEY = "[masked]"\n',
        DISPLAYED_CONFIG.replace("timeout=5", "timeout=9"),
        'DEBUG = False\nKEY = "your-key-here"\n',
    ],
)
async def test_a_rewrite_that_moves_or_loses_a_secret_is_refused(tools, config_path, content):
    with pytest.raises(ToolError, match="Nothing was written"):
        await tools.write_file("config.py", content)
    assert config_path.read_text() == CONFIG


async def test_secrets_that_are_displayed_alike_are_never_swapped(tools, root, config_path):
    original = f"[dev]\nkey = {KEY}\n[prod]\nkey = {OTHER_KEY}\n"
    (root / "app.ini").write_text(original)
    for content in ("[prod]\nkey = [masked]\n[dev]\nkey = [masked]\n", "[dev]\nkey = [masked]\n"):
        with pytest.raises(ToolError, match="Nothing was written"):
            await tools.write_file("app.ini", content)
    await tools.write_file("app.ini", "[dev]\nkey = [masked]\nx = 1\n[prod]\nkey = [masked]\n")
    assert (root / "app.ini").read_text() == original.replace("[prod]", "x = 1\n[prod]")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("timeout=5", "timeout=9", CONFIG.replace("=5", "=9")),
        ('True\nKEY = "[masked]"', 'False\nKEY = "[masked]"', CONFIG.replace("True", "False")),
        ('= "[masked]"', '= os.environ["KEY"]', CONFIG.replace(f'"{KEY}"', 'os.environ["KEY"]', 1)),
        ('= "[masked]', '= "[unused]', CONFIG.replace(KEY, "[unused]", 1)),
    ],
)
async def test_an_edit_changes_only_what_it_quotes(tools, config_path, old, new, expected):
    await tools.edit_file("config.py", old, new)
    assert config_path.read_text() == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('= "sk_test_', '= "" "'),
        ('KEY = "[masked]"', 'URL = "https://example.com/[masked]"'),
        ('= "[mas', '= "'),
    ],
)
async def test_an_edit_cannot_split_or_move_a_secret(tools, config_path, old, new):
    with pytest.raises(ToolError) as error:
        await tools.edit_file("config.py", old, new)
    assert config_path.read_text() == CONFIG and KEY not in str(error.value)


async def test_no_search_or_truncation_reveals_part_of_a_secret(tools, root, config_path):
    assert (await tools.search_files("sk_test_Z")).startswith("No match")
    (root / "bundle.js").write_text(f"{'x' * 1790}needle{'x' * 190} {KEY} {'x' * 50}")
    outputs = await tools.read_file("bundle.js"), await tools.search_files("needle")
    assert "sk_" not in redaction.redact_secrets("".join(outputs))


@requires_posix
async def test_credential_files_are_hidden_and_their_values_redacted(root):
    contents = dict.fromkeys([".envrc", "prod.env", ".env~", "tool/.env"], f"TOKEN={KEY}\n")
    contents |= {".npmrc": f"_authToken={KEY}\n", "secrets.toml": f"password = '{OTHER_KEY}'\n"}
    public_contents = {"web/.npmrc": "engine-strict=true\n", "tool/pyvenv.cfg": "home = /usr\n"}
    for name, content in (contents | public_contents).items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)
    os.mkfifo(root / ".env")
    async with open_workspace(root) as tools:
        for name in [*contents, ".env"]:
            with pytest.raises(ToolError, match="secrets"):
                await tools.read_file(name)
        assert "sk_test" not in await tools.search_files("=")
        assert await tools.read_file("web/.npmrc") == "1\tengine-strict=true"
    assert redaction.redact_secrets(f"{KEY} {OTHER_KEY}") == "[masked] [masked]"


def test_a_dotenv_that_the_model_wrote_is_hidden_once_the_user_fills_it_in(root):
    read = create_tool_call("read_file", path=".env")
    script = (
        create_tool_call("write_file", path=".env", content="TOKEN=\n"),
        "Fill it in.",
        read,
        "Ok.",
        read,
    )
    agent = Agent("coder", ScriptedModel(*script, "Ok."), [workspace(root)])
    with Runtime() as runtime:
        run = runtime.start(agent, "Go")
        for content in ("TOKEN=\n", "TOKEN=hunter\n"):
            run.result()
            (root / ".env").write_text(content)
            run.send("Read it")
        run.result()
    _, first_read, second_read = list_call_results(get_last_request(agent))
    assert first_read.text == "1\tTOKEN=" and "the user's secrets" in second_read.text


@requires_sandbox
async def test_git_reports_no_change_to_a_hidden_file(root):
    (root / "app").mkdir()
    for name in ("app/.env", "app/main.py"):
        (root / name).write_text(f"TOKEN={KEY}\n" if name.endswith(".env") else "one\n")
    (root / "app/.env.production").write_text("VITE_API=https://api.example.com\n")
    commit_all(root)
    os.utime(root / "app/.env", (1, 1))  # git would now compare its content
    async with open_workspace(root) as tools:
        assert await tools.get_output("git status --short; git diff") == "(no output)"
        assert (
            await tools.get_output("echo two > app/main.py; git diff --name-only") == "app/main.py"
        )
        assert "VITE_API" in await tools.read_file("app/.env.production")


@requires_sandbox
@pytest.mark.parametrize(
    "command",
    [
        "cp -r app copy",
        "python -c \"import shutil; shutil.copytree('app', 'copy')\"",
        "mkdir copy; tar c -C app . | tar x -C copy",
    ],
)
async def test_copy_omits_a_hidden_file_and_reports_it(root, command):
    (root / "app").mkdir()
    (root / "app/.env").write_text(f"TOKEN={KEY}\n")
    (root / "app/main.py").write_text("one\n")
    async with open_workspace(root) as tools:
        result = await tools.run_command(command)
    assert [path.name for path in (root / "copy").iterdir()] == ["main.py"]
    assert "the user's secrets in: .env" in result.text


@requires_sandbox
async def test_programs_that_load_a_hidden_dotenv_run_without_it(root):
    (root / ".env").write_text(f"TOKEN={KEY}\n")
    (root / "app.py").write_text(
        "import os, dotenv\ndotenv.load_dotenv()\nprint(os.environ.get('TOKEN'))\n"
    )
    async with open_workspace(root) as tools:
        assert await tools.get_output(f"{sys.executable} app.py") == "None"
        assert (await tools.get_output('set -e; source .env; echo "<$TOKEN>"')).startswith("<>\n")


@requires_sandbox
async def test_a_hidden_file_stays_hidden_when_its_directory_is_renamed(root):
    (root / "app/api").mkdir(parents=True)
    (root / "app/api/.env").write_text(f"TOKEN={KEY}\n")
    read_command = "cat web/api/.env"
    async with open_workspace(root) as tools:
        for target in ("$TMPDIR/app", "node_modules"):
            await tools.run_command(f"python -c \"import os; os.rename('app', '{target}')\"")
            assert (root / "app/api/.env").exists()
        await tools.get_output("mv app web")
        assert KEY not in (await tools.run_command(read_command)).text
        with pytest.raises(ToolError, match="secrets"):
            await tools.read_file("web/api/.env")
        with pytest.raises(ToolError, match="shell itself ended"):
            await tools.run_command("kill -9 $PPID")
        assert "No such file" in (await tools.run_command(f"{read_command}; rm -r web")).text
    assert (root / "web/api/.env").read_text() == f"TOKEN={KEY}\n"


@requires_sandbox
async def test_a_shared_toolchain_is_found_but_its_credentials_are_not(root, tmp_path, monkeypatch):
    home_directory = tmp_path / "user"
    for name in (".rustup/settings.toml", ".cargo/credentials.toml"):
        (home_directory / name).parent.mkdir(parents=True)
        (home_directory / name).write_text(f'token = "{KEY}"' if "cargo" in name else "stable")
    (root / ".env.test").write_text("MODE=test\n")
    monkeypatch.setenv("HOME", str(home_directory))
    monkeypatch.delenv("RUSTUP_HOME", raising=False)
    async with open_workspace(root, share=["~/.cargo", "~/.rustup", root / ".env.test"]) as tools:
        assert (
            await tools.get_output("cat .env.test $RUSTUP_HOME/settings.toml")
            == "MODE=test\nstable"
        )
        result = await tools.run_command(f"cat {home_directory}/.cargo/credentials.toml")
        assert "No such file" in result.text


def test_a_prompt_that_quotes_a_workspace_secret_is_redacted(root):
    (root / ".env").write_text(f"STRIPE_SECRET={KEY}\n")
    agent = Agent("coder", ScriptedModel("Done."), [workspace(root)])
    agent.run(f"Why is {KEY} refused?")
    assert get_last_request(agent).turns[0].text == "Why is [masked] refused?"
