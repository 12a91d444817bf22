def pytest_terminal_summary(terminalreporter):
    """List the figures that tests record, which are those of docs/validation.md."""
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            for name, value in report.user_properties:
                terminalreporter.write_line(f"{report.head_line}: {name} = {value}")
