from normcheck_cli.main import program

program()
