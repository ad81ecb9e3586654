from cyberined.cli.entry import main

main()
