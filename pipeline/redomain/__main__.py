from redomain.cli import main

main()
