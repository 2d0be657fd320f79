from jaxprobe.cli.main import main

main()
