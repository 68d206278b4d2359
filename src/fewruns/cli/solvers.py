"""The `fewruns solvers` command."""


def run_command(*profiles: str) -> None:
    """Show the solver profiles, and which are installed.

    Parameters
    ----------
    profiles
        Names, or paths of your own profiles to check. By default, all built-in profiles.
    """
    from fewruns.solving.profiles import Solver

    rows = [("Solver", "Solves", "Installed")]
    for solver in map(Solver.load, profiles) if profiles else Solver.list_builtin():
        rows.append(
            (solver.name, ", ".join(solver.kinds), "yes" if solver.installed else f"no: {solver.install}")
        )
    name_width, kinds_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, kinds, installed in rows:
        print(f"{name:<{name_width}}  {kinds:<{kinds_width}}  {installed}")
