"""`make matrix`: the suite, without the frameworks, on the oldest, the development and the newest torch."""

import nox

nox.options.error_on_missing_interpreters = True
nox.options.reuse_existing_virtualenvs = True  # a build of torch can be several gigabytes

_VERSIONS = (
    "import platform, torch, wrapt; "
    "print('Python', platform.python_version(), 'torch', torch.__version__, 'wrapt', wrapt.__version__)"
)


@nox.session(python="3.10")
def oldest(session: nox.Session) -> None:
    """torch 2.6 and wrapt 2.4."""
    _test(session, "torch==2.6.*", "wrapt==2.4.*")


@nox.session(python="3.11")
def development(session: nox.Session) -> None:
    """torch 2.13.0."""
    _test(session, "torch==2.13.0")


@nox.session(python="3.14")
def newest(session: nox.Session) -> None:
    """The newest torch and wrapt that pip finds."""
    _test(session, "torch", "wrapt")


def _test(session: nox.Session, *requirements: str) -> None:
    session.install("--upgrade", *requirements)
    session.install("--editable", ".[test,bench]", *requirements)
    session.run("python", "-c", _VERSIONS)
    session.run("python", "-m", "pytest", *(session.posargs or ["-n", "auto", "--maxprocesses=4", "--dist=worksteal"]))
