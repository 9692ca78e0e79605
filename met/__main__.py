from met.commands.app import main

main()
