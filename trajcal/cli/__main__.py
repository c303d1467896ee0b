from trajcal.cli import main

main()
