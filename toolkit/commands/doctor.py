"""`toolkit doctor`."""

import click


@click.command("doctor")
def command() -> int:
    """Check the devices and back ends, and suggest fixes."""
    from toolkit.commands.output import print_line
    from toolkit.doctor import run_diagnostics
    from toolkit.records.machine import count_usable_cores, get_available_memory, get_cache_directory
    from toolkit.records.runs import get_runs_directory

    print_line(f"{count_usable_cores()} usable cores, {get_available_memory() / 1e9:.1f} GB of memory free")
    print_line(f"Runs go in {get_runs_directory()}, and data is cached in {get_cache_directory()}\n")
    checks = []
    for check in run_diagnostics():
        print_line(f"{check.name:<18} {check.state:<7} {check.detail}")
        checks.append(check)
    for fix in dict.fromkeys(check.fix for check in checks if check.fix):
        print_line(f"\nFix: {fix}")
    return int(any(check.state == "broken" for check in checks))
