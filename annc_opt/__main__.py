from annc_opt.cli import main

main()
