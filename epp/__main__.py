from epp.cli import main

main()
