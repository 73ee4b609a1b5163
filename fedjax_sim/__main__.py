from fedjax_sim.cli.main import main

main()
