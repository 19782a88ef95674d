from mpsearch.cli.main import main

main()
