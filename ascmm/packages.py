"""The packages that ascmm needs, and how to add them to a server's environment without changing any that it has."""

from importlib import metadata

# Those of pyproject.toml, which an install with --no-deps leaves out.
PACKAGES = (
    *("alembic", "charset-normalizer", "click", "cloudpickle", "filelock", "jinja2", "matplotlib", "ml_dtypes"),
    *("numpy", "optuna", "pandas", "pyyaml", "rich", "scipy", "sqlalchemy", "threadpoolctl"),
)
PACKAGE_OF_MODULE = {"yaml": "pyyaml", "charset_normalizer": "charset-normalizer"}
INSTALL = "pip install -c <(pip list --format=freeze)"
INSTALL_PYASC = "pip install --no-deps pyasc==1.1.1"  # it asks for numpy below 2, but runs on 2


def how_to_install(error: ModuleNotFoundError) -> str:
    """Names all that is missing, so that one install is enough."""
    module = (error.name or "").partition(".")[0]
    wanted = PACKAGE_OF_MODULE.get(module, module)
    missing = [name for name in PACKAGES if name == wanted or not any(metadata.distributions(name=name))]
    commands = [" ".join([INSTALL, *missing])] * bool(missing) + [INSTALL_PYASC] * (module == "asc")
    if not commands:
        return f"{error}; install the package that has it"
    return "\n    ".join([f"{error}. This adds what is missing, and changes no package that you have:", *commands])
