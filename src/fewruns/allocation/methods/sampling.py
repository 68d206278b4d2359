"""The methods that draw random designs and keep the best: "random", "pool" and "sample"."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from fewruns.allocation.constraints import Constraints
from fewruns.allocation.feasibility.moves import sample_random_walk
from fewruns.allocation.feasibility.rounding import round_randomly
from fewruns.allocation.methods.conic_relaxation import solve_relaxation
from fewruns.allocation.methods.connectivity import connect_incumbent
from fewruns.allocation.methods.cuts import add_no_good_cut
from fewruns.allocation.methods.initial_design import draw_random_design
from fewruns.allocation.search.context import SearchContext
from fewruns.allocation.search.relaxation import compute_dual_bound
from fewruns.numerics import Ints
from fewruns.solving import Solver
from fewruns.status import DeadlineExceeded

_DEFAULT_POOL_SIZE = 10_000
_DEFAULT_SAMPLE_SIZE = 1_000


def run_random_method(search: SearchContext) -> None:
    """Keep the initial incumbent, which is a random design, and connect it if there are no covariates."""
    search.steps.append("one random design")
    connect_incumbent(search)


def run_pool_method(search: SearchContext) -> None:
    """Run Algorithm 1 of the allocation paper, drawing feasible candidates instead of filtering."""
    pool_size, constraints = search.draw_count or _DEFAULT_POOL_SIZE, search.constraints
    if solver := search.solvers.select_requested_solver("milp"):
        search.steps.append(f"the best of up to {pool_size:,} candidates from the MILP on {solver.name}")
        get_time_limit = search.monitor.poll_remaining_seconds
        for design in generate_milp_designs(constraints, pool_size, solver, search.rng, get_time_limit):
            search.incumbent.update_design(design)
    else:
        search.steps.append(f"the best of {pool_size:,} candidates from the switch chain")
        run_count, stride = constraints.design_size, search.free_run_count // 4 + 5
        design_operations = search.objective.estimate_value_operations(run_count) + 3000 * run_count
        batch_size = int(np.clip(1e9 / design_operations, 1, 500))
        for start in range(0, pool_size, batch_size):
            search.monitor.poll_deadline()
            count = min(batch_size, pool_size - start)
            designs = sample_random_walk(constraints, draw_random_design(search), count, stride, search.rng)
            search.incumbent.update_from_batch(designs)
    compute_dual_bound(search)


def run_sample_method(search: SearchContext) -> None:
    """Run section 4.3 of the paper: draw designs with the relaxed weights as inclusion probabilities."""
    sample_size, relaxation = search.draw_count or _DEFAULT_SAMPLE_SIZE, solve_relaxation(search)
    weights = search.uniform_weights if relaxation is None else relaxation.weights
    solver_name = search.solvers.select_solver("milp").name
    search.steps.append(f"the best of {sample_size:,} draws, rounded on {solver_name}")
    solver = search.solvers.select_requested_solver("milp")
    for _ in range(sample_size):
        search.monitor.poll_deadline()
        design = round_randomly(search.constraints, weights, search.rng, solver, search.monitor.deadline)
        search.incumbent.update_design(design)
        if search.is_within_gap(0.0):
            return


def generate_milp_designs(
    constraints: Constraints,
    count: int,
    solver: Solver,
    rng: Generator,
    get_time_limit: Callable[[], float | None] = lambda: None,
) -> Iterator[Ints]:
    """Yield `count` distinct designs, or all of them if there are fewer.

    Random costs diversify the designs. Once they keep repeating, every visited design gets a no-good cut, so
    each solve finds a new design until the MILP is infeasible.
    """
    free_cells, required_cells = constraints.free_cells, constraints.required_cells
    program = constraints.build_program(
        free_cells, required_cells, solver, integer=not constraints.is_network
    )
    visited: set[bytes] = set()
    design_count, repeat_count, has_cuts = 0, 0, False
    while design_count < count:
        result = program.solve(rng.random(len(free_cells)), gap=0.5, time_limit=get_time_limit())
        if result.status == "time_limit":
            raise DeadlineExceeded
        if result.x is None:
            return
        columns = np.flatnonzero(result.x > 0.5)
        key, design = columns.tobytes(), np.union1d(required_cells, free_cells[columns])
        repeat_count = repeat_count + 1 if key in visited else 0
        if not repeat_count and constraints.is_feasible(design):
            design_count += 1
            yield design
        visited.add(key)
        if has_cuts:
            add_no_good_cut(program, columns)
        elif repeat_count > len(visited) // 10:
            # Cuts are deferred because they make the vertices fractional, and each solve much slower.
            program = constraints.build_program(free_cells, required_cells, solver, integer=True)
            has_cuts = True
            for visited_key in sorted(visited):
                add_no_good_cut(program, np.frombuffer(visited_key, dtype=np.int64))
