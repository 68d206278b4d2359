from fewruns.cli import main


def test_solvers_lists_all_builtin_profiles(capsys):
    assert main(["solvers"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()[1:]}
    assert set(rows) == {"highs", "clarabel", "scs", "scip", "cbc", "glpk", "gurobi", "cplex", "mosek"}
    assert rows["highs"].split() == ["highs", "lp,", "milp", "yes"]


def test_solvers_missing_program_prints_install_hint(tmp_path, capsys):
    profile = tmp_path / "custom.toml"
    profile.write_text('name = "custom"\nkinds = ["lp"]\nprogram = "no-such-program"\ninstall = "ask IT"')
    assert main(["solvers", str(profile)]) == 0
    assert "no: ask IT" in capsys.readouterr().out
