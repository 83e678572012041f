"""Sets up .venv in this checkout, once, then runs a command in it. It needs only Python 3.11 or later.

python3 scripts/run.py train CartPole-v1    any steadydream command
python3 scripts/run.py test                 the tests; further words go to pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("STEADYDREAM_VENV", ROOT / ".venv"))
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")


def set_up() -> None:
    stamp, wanted = VENV / "installed-pyproject.toml", (ROOT / "pyproject.toml").read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing steadydream in {VENV}. This happens once, and torch is a large download.", file=sys.stderr)
    if not (VENV / "pyvenv.cfg").exists() or not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True)
    if subprocess.call([BIN / "python", "-m", "pip", "install", "--editable", f"{ROOT}[test]"], stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_bytes(wanted)


def main(words: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("steadydream needs Python 3.11 or later.")
    set_up()
    if words[:1] == ["test"]:
        os.chdir(ROOT)
        command = [str(BIN / "pytest"), *words[1:]]
    else:
        if os.environ.get("VIRTUAL_ENV") != str(VENV):
            print(f"For the steadydream and tensorboard commands, activate {BIN / 'activate'}", file=sys.stderr)
        command = [str(BIN / "steadydream"), *words]
    if os.name == "nt":  # exec there would give the prompt back at once
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
