from epp.cli.main import main

main()
