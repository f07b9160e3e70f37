import shlex
import zipfile

from outlast.system.extras import get_install_command
from tests.support.environment import ROOT
from tests.support.processes import run_process, run_python


def test_the_wheel_holds_every_file_of_the_package_and_no_other(tmp_path):
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    source = ROOT / "src"
    files = [f for f in (source / "outlast").rglob("*") if f.is_file() and f.suffix != ".pyc"]
    assert wheel_files == {file.relative_to(source).as_posix() for file in files}
    assert {"outlast/assistant/instructions.md", "outlast/server/static/index.html"} < wheel_files


def test_the_command_for_an_extra_works_and_asks_no_index_for_outlast():
    result = run_process(*shlex.split(get_install_command("search")), "--dry-run", "--no-index")
    assert result.returncode == 0, result.stderr
