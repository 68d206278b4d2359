"""Solver profiles: supported problem kinds, option names, and the assignment of solvers to steps."""

import math
import shutil
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from fewruns.errors import InputError, SolverError
from fewruns.validation import suggest_closest_match

type ProblemKind = Literal["lp", "milp", "conic", "mixed-integer conic"]
type OptionValue = bool | int | float | str

# A wheel contains a copy of the repository's solvers/ directory; an editable install reads the original.
_WHEEL_DIRECTORY = Path(__file__).parent / "builtin"
_BUILTIN_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else Path(__file__).parents[3] / "solvers"

# Persistent solvers retain their last time limit, so time_limit=None is passed as this value.
_MAX_TIME_LIMIT = 1e8
# Several solvers interpret a time limit of zero as unlimited.
_MIN_TIME_LIMIT = 1e-3

_LIST_SOLVERS_HINT = "Run `fewruns solvers` to list the alternatives."


@dataclass(frozen=True)
class SolverInterface:
    """The ``[pyomo]`` or ``[cvxpy]`` table of a profile: how that library calls the solver.

    Attributes
    ----------
    name : str
        The solver's name in that library.
    time_limit, gap : str
        The names of the options for the time limit in seconds and for the relative gap.
    threads : str or None
        The name of the option for the thread count, if the solver has one.
    options : dict of str to bool, int, float or str
        Options passed on every solve.
    inside : str or None
        The CVXPY keyword that the options are nested under, such as "mosek_params".
    whole_seconds : bool
        Whether the time limit must be an integer.
    duals : bool
        Whether Pyomo can read LP duals from the solver.
    semidefinite : bool
        Whether CVXPY can pass semidefinite constraints to the solver.
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str
    time_limit: str
    gap: str
    threads: str | None = None
    options: dict[str, OptionValue] = field(default_factory=dict, hash=False)
    inside: str | None = None
    whole_seconds: bool = False
    duals: bool = True
    semidefinite: bool = False

    def build_options(
        self, time_limit: float | None, gap: float | None, thread_count: int
    ) -> dict[str, OptionValue]:
        """Return the options for one solve, keyed by the solver's own option names."""
        seconds = _MAX_TIME_LIMIT if time_limit is None else time_limit
        seconds = min(max(seconds, _MIN_TIME_LIMIT), _MAX_TIME_LIMIT)
        options = {self.gap: 0.0, **self.options}
        options[self.time_limit] = math.ceil(seconds) if self.whole_seconds else float(seconds)
        if gap is not None:
            options[self.gap] = float(gap)
        if self.threads is not None:
            options[self.threads] = thread_count
        return options


@dataclass(frozen=True)
class Solver:
    """A solver profile. `Solver.load` reads one by name or from a TOML file.

    Attributes
    ----------
    name : str
        The name that plans and error messages show.
    kinds : tuple of {"lp", "milp", "conic", "mixed-integer conic"}
        The supported problem kinds. The first two are solved through Pyomo, the others through CVXPY.
    module, program : str or None
        The required Python module, and the required executable (a path, or a name on the PATH).
    install : str
        The installation instruction, shown when the solver is not installed.
    threads : int
        The maximum thread count. With 1, every solver is deterministic for a fixed seed.
    pyomo, cvxpy : SolverInterface or None
        How each library calls the solver.
    verbose : bool
        Whether every solve streams the solver's log to standard error.

    Examples
    --------
    >>> import fewruns as fr
    >>> solver = fr.Solver.load("highs")
    >>> solver.kinds, solver.installed
    (('lp', 'milp'), True)
    """

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str
    kinds: tuple[ProblemKind, ...]
    module: str | None = None
    program: str | None = None
    install: str = "see its documentation"
    threads: int = 1
    pyomo: SolverInterface | None = None
    cvxpy: SolverInterface | None = None
    verbose: bool = False

    @classmethod
    def load(cls, source: str | PathLike[str] | Solver) -> Solver:
        """Load a built-in profile by name, or a profile from a TOML file.

        Parameters
        ----------
        source : str, path-like or Solver
            A case-insensitive name such as "highs", a path, or a profile, which is returned unchanged.

        Returns
        -------
        Solver
            The profile. Its solver need not be installed.

        Raises
        ------
        InputError
            If the file is unreadable or is not a valid profile.
        SolverError
            If `source` is neither a built-in name nor a path.
        """
        if isinstance(source, Solver):
            return source
        if not isinstance(source, str | PathLike):
            raise InputError(f"solver={source!r} must be a name, the path of a profile or an fr.Solver.")
        builtin_paths = _find_builtin_profiles()
        name = str(source).lower()
        if name in builtin_paths:
            return _read_builtin_profile(builtin_paths[name])
        if name.endswith(".toml") or Path(source).is_file():
            return _read_user_profile(Path(source))
        raise SolverError(
            f'solver="{source}" is not a built-in solver or a profile file.',
            f"{suggest_closest_match(name, builtin_paths)} "
            f"Pass one of {', '.join(builtin_paths)}, or the path of a .toml profile.",
        )

    @classmethod
    def list_builtin(cls) -> list[Solver]:
        """List the built-in profiles.

        Returns
        -------
        list of Solver
            In alphabetical order, including the solvers that are not installed.
        """
        return [_read_builtin_profile(path) for path in _find_builtin_profiles().values()]

    @property
    def installed(self) -> bool:
        """Whether `module` and `program` are available. A licence is checked only by a solve."""
        has_module = self.module is None or find_spec(self.module.partition(".")[0]) is not None
        return has_module and (self.program is None or shutil.which(self.program) is not None)

    def get_interface(self, kind: ProblemKind) -> SolverInterface:
        """Get the interface for a problem kind.

        Parameters
        ----------
        kind : {"lp", "milp", "conic", "mixed-integer conic"}
            The kind of the problem to solve.

        Returns
        -------
        SolverInterface
            `pyomo` for the linear kinds, and `cvxpy` for the conic kinds.

        Raises
        ------
        SolverError
            If the solver does not support `kind`, is not installed, or has no such interface.
        """
        if kind not in self.kinds:
            raise SolverError(
                f"The solver {self.name} supports {_format_kinds(self.kinds)} problems, not {kind} problems.",
                _LIST_SOLVERS_HINT,
            )
        if not self.installed:
            raise SolverError(f"The solver {self.name} is not installed.", f"To install it: {self.install}.")
        library, interface = ("pyomo", self.pyomo) if kind in ("lp", "milp") else ("cvxpy", self.cvxpy)
        if interface is None:
            raise SolverError(
                f"The profile of {self.name} has no [{library}] table, which {kind} problems require.",
                f'Add the table, or remove "{kind}" from kinds.',
            )
        return interface

    def build_error(self, reason: str | Exception) -> SolverError:
        """Build the exception for a failed solve.

        Parameters
        ----------
        reason : str or Exception
            The cause, as the solver reported it.

        Returns
        -------
        SolverError
            An exception that names the solver and `reason`.
        """
        description = " ".join(_describe_exception(reason).split()).rstrip(".")
        return SolverError(f"The solver {self.name} failed: {description}.", _LIST_SOLVERS_HINT)


type SolverSource = str | PathLike[str] | Solver
type SolverLike = SolverSource | Sequence[SolverSource]


def assign_solvers(
    solver: SolverLike | None, steps: Sequence[ProblemKind], method: str
) -> dict[ProblemKind, Solver]:
    """Assign each of a method's steps to the requested solver that supports it.

    If two solvers support a step, the one with fewer `kinds` is assigned: Clarabel, not Gurobi, for "conic".

    Parameters
    ----------
    solver : str, path-like, Solver, sequence of these, or None
        The requested solvers.
    steps : sequence of {"lp", "milp", "conic", "mixed-integer conic"}
        The problem kinds that the method solves.
    method : str
        The method's name, for error messages.

    Returns
    -------
    dict of str to Solver
        The solver by problem kind. A step that no requested solver supports is omitted.

    Raises
    ------
    SolverError
        If a requested solver is not installed, or is assigned no step.
    """
    if solver is None:
        return {}
    sources = solver if isinstance(solver, Sequence) and not isinstance(solver, str) else [solver]
    assignment: dict[ProblemKind, Solver] = {}
    for profile in sorted(dict.fromkeys(map(Solver.load, sources)), key=lambda profile: len(profile.kinds)):
        supported_steps = [step for step in steps if step in profile.kinds]
        if not supported_steps:
            reason = f"its steps are {_format_kinds(steps)}" if steps else "it calls no solver"
            raise SolverError(
                f'Method "{method}" has no step for {profile.name}, which solves '
                f"{_format_kinds(profile.kinds)} problems: {reason}.",
                "Choose another solver or method.",
            )
        unassigned_steps = [step for step in supported_steps if step not in assignment]
        if not unassigned_steps:
            raise SolverError(
                f'Method "{method}" has no unassigned step for {profile.name}: '
                f"its {supported_steps[0]} step is assigned to {assignment[supported_steps[0]].name}.",
                "Pass only one of the two solvers.",
            )
        for step in unassigned_steps:
            profile.get_interface(step)  # Fail before the search starts if the solver is unusable.
            assignment[step] = profile
    return assignment


def _describe_exception(reason: str | BaseException) -> str:
    """Return the text of the root cause, with its error code, which may be all that Gurobi reports."""
    if isinstance(reason, str):
        return reason
    if reason.__cause__ is not None:
        return _describe_exception(reason.__cause__)
    text, code = str(reason).strip().rstrip(".") or type(reason).__name__, getattr(reason, "errno", None)
    return text if code is None or str(code) in text else f"{text} (error {code})"


def _format_kinds(kinds: Sequence[ProblemKind]) -> str:
    """Join `kinds` as "lp, milp and conic"."""
    return " and ".join(filter(None, [", ".join(kinds[:-1]), *kinds[-1:]]))


def _find_builtin_profiles() -> dict[str, Path]:
    """Return the paths of the built-in profiles by name, in alphabetical order."""
    return {path.stem: path for path in sorted(_BUILTIN_DIRECTORY.glob("*.toml"))}


def _read_builtin_profile(path: Path) -> Solver:
    """Read a profile without importing pydantic; the test suite validates the built-in profiles."""
    fields: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8"))
    fields |= {key: SolverInterface(**fields[key]) for key in ("pyomo", "cvxpy") if key in fields}
    return Solver(kinds=tuple(fields.pop("kinds")), **fields)


def _read_user_profile(path: Path) -> Solver:
    """Read and validate a profile, raising `InputError` with every invalid key."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(Solver).validate_python(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read the solver profile {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except ValidationError as error:
        details = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise InputError(f"{path} is not a valid solver profile: {details}.") from error
