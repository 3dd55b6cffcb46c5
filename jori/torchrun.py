from jori.cli import main

main("jori.cli.torchrun:app")
