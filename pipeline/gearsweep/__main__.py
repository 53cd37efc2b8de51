from gearsweep.cli import main

main()
