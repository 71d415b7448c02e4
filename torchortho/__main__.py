from torchortho._demo import main

main()
