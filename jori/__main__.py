from jori.cli import main

main()
