from paring.cli.app import main

main()
