from tools.gpu_check.run import main

main()
