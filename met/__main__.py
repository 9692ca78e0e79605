from met.cli.app import main

main()
