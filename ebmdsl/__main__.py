from ebmdsl.cli.main import main

main()
