from mpitrain.cli.main import main

main()
