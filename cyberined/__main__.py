from cyberined.cli.main import main

main()
