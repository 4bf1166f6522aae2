from real_hpc.launchers.cli import main

main()
